//! Reading a cases file.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use csv::{ReaderBuilder, StringRecord, Trim};

use super::workload::{HeadOrder, Workload, parse_cache_dtype};

const BUILT_IN: &str = include_str!("../../cases.csv");
const MAX_BYTES: u64 = 16 << 20;
const REQUIRED: [&str; 7] = ["name", "kind", "q_heads", "kv_heads", "head_dim", "kv_dtype", "lengths"];
/// Nothing reads `notes`. Other names are refused, because a misspelt one would time the wrong shape.
const OPTIONAL: [&str; 8] =
    ["page_size", "head_order", "q_tokens", "shared_prefix", "window", "fused", "batch_invariant", "notes"];

/// The cases in a file, or the built-in ones.
pub fn read(path: Option<&Path>) -> Result<Vec<Workload>> {
    let Some(path) = path else { return parse(BUILT_IN) };
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_BYTES, "a cases file can have {} MiB", MAX_BYTES >> 20);
        let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        parse(&text.context("it is not UTF-8 text: save it as \"CSV UTF-8\"")?)
    };
    read().with_context(|| path.display().to_string())
}

fn parse(text: &str) -> Result<Vec<Workload>> {
    // No column's name has one of these, so the header shows which separates them.
    let delimiter = [b',', b';', b'\t']
        .into_iter()
        .find(|&delimiter| rows(text, delimiter).any(|row| row.is_ok_and(|row| is_header(&row))));
    let delimiter =
        delimiter.with_context(|| format!("no line names the columns, as in {}", REQUIRED.join(",")))?;
    let mut rows = rows(text, delimiter).skip_while(|row| row.as_ref().is_ok_and(|row| !is_header(row)));
    let columns: Vec<_> = rows.next().transpose()?.iter().flatten().map(column_name).collect();
    for (index, column) in columns.iter().enumerate().filter(|(_, column)| !column.is_empty()) {
        let known = REQUIRED.contains(&column.as_str()) || OPTIONAL.contains(&column.as_str());
        ensure!(
            known,
            "unknown column {column:?}; the columns are {}",
            [&REQUIRED[..], &OPTIONAL].concat().join(", ")
        );
        ensure!(!columns[..index].contains(column), "two columns are named {column}");
    }
    if let Some(missing) = REQUIRED.iter().find(|&required| !columns.iter().any(|column| column == required))
    {
        bail!("the column {missing} is missing");
    }
    let parse_row = |row: csv::Result<StringRecord>| {
        let row = row?;
        let end = row.position().map_or(0, |position| position.byte() as usize);
        let start = text.len() - text[end..].trim_start_matches(['\r', '\n']).len();
        Row { columns: &columns, cells: &row }
            .workload()
            .with_context(|| format!("line {}", text[..start].lines().count() + 1))
    };
    let workloads = rows.map(parse_row).collect::<Result<Vec<_>>>()?;
    ensure!(!workloads.is_empty(), "there are no cases below the header");
    Ok(workloads)
}

/// The rows that are not blank.
fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = csv::Result<StringRecord>> {
    let reader = ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .from_reader(text.as_bytes());
    reader.into_records().filter(|row| !row.as_ref().is_ok_and(|row| row.iter().all(str::is_empty)))
}

fn column_name(cell: &str) -> String {
    cell.to_lowercase().replace([' ', '-'], "_")
}

fn is_header(row: &StringRecord) -> bool {
    row.iter().filter(|cell| REQUIRED.contains(&column_name(cell).as_str())).count() > 1
}

struct Row<'a> {
    columns: &'a [String],
    cells: &'a StringRecord,
}

impl Row<'_> {
    fn optional<T, E: Display>(
        &self,
        column: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let cell =
            self.columns.iter().zip(self.cells).find(|(name, cell)| *name == column && !cell.is_empty());
        cell.map(|(_, cell)| parse(cell).map_err(|error| anyhow!("{column} is {cell:?}: {error}")))
            .transpose()
    }

    fn required<T, E: Display>(&self, column: &str, parse: impl Fn(&str) -> Result<T, E>) -> Result<T> {
        self.optional(column, parse)?.with_context(|| format!("{column} is empty"))
    }

    fn workload(&self) -> Result<Workload> {
        let unnamed = |index: usize| self.columns.get(index).is_none_or(String::is_empty);
        if let Some((_, cell)) =
            self.cells.iter().enumerate().find(|&(index, cell)| unnamed(index) && !cell.is_empty())
        {
            bail!("{cell:?} is in a column with no name");
        }
        let workload = Workload {
            name: self.required("name", name)?,
            kind: self.required("kind", choice)?,
            q_heads: self.required("q_heads", count)?,
            kv_heads: Some(self.required("kv_heads", count)?),
            head_dim: Some(self.required("head_dim", count)?),
            kv_dtype: self.required("kv_dtype", parse_cache_dtype)?,
            lengths: self.required("lengths", str::parse)?,
            page_size: self.optional("page_size", count)?,
            head_order: self.optional("head_order", choice)?.unwrap_or(HeadOrder::Nhd),
            q_tokens: self.optional("q_tokens", count)?.unwrap_or(1),
            shared_prefix: self.optional("shared_prefix", count)?.unwrap_or(0),
            window: self.optional("window", count)?,
            fused: self.optional("fused", flag)?.unwrap_or(false),
            batch_invariant: self.optional("batch_invariant", flag)?.unwrap_or(false),
        };
        workload.validate().map(|()| workload)
    }
}

/// A name is printed on one line of a table.
fn name(cell: &str) -> Result<String, &'static str> {
    if cell.contains(char::is_control) { Err("expected one line of text") } else { Ok(cell.into()) }
}

/// Data frames write a column of integers with gaps as `4.0`. `4.000` could be four thousand, so it is refused.
fn count(cell: &str) -> Result<usize, &'static str> {
    cell.strip_suffix(".0").unwrap_or(cell).parse().map_err(|_| "expected a whole number, in digits alone")
}

fn flag(cell: &str) -> Result<bool, &'static str> {
    match cell.to_lowercase().as_str() {
        "true" | "yes" | "1" | "1.0" => Ok(true),
        "false" | "no" | "0" | "0.0" => Ok(false),
        _ => Err("expected true or false"),
    }
}

fn choice<T: ValueEnum>(cell: &str) -> Result<T, String> {
    T::from_str(cell, true).map_err(|_| {
        let values = T::value_variants().iter().filter_map(T::to_possible_value);
        format!(
            "expected {}",
            values.map(|value| value.get_name().to_owned()).collect::<Vec<_>>().join(" or ")
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = "name,kind,q_heads,kv_heads,head_dim,kv_dtype,lengths";

    #[test]
    fn built_in_cases_count_their_bytes() {
        let cases = parse(BUILT_IN).unwrap();
        let bytes = |name: &str| cases.iter().find(|case| case.name == name).unwrap().bytes();
        assert_eq!(bytes("llama8b-64x4k"), 1 << 30);
        assert_eq!(bytes("mla16-64x4k"), 288 << 20);
        assert_eq!(bytes("int4-64x4k"), 64 * 4096 * 8 * 2 * (64 + 8));
        assert_eq!(bytes("prefix-64x4k+256"), (4096 + 64 * 256) * 8 * 2 * 256);
    }

    #[test]
    fn files_as_spreadsheets_save_them_give_the_same_cases() {
        let clean =
            format!("{HEADER},window,fused\na,gqa,8,2,64,fp8,2x100+1x7,50,true\nb,mla,16,1,576,bf16,1x9,,\n");
        let saved = [
            format!("\u{feff}{}", clean.replace('\n', "\r\n")),
            clean.replace(',', ";"),
            clean.replace(',', "\t"),
            clean.replace(',', " , ").replace('\n', ",,\n,,\n\n"),
            clean.replace("fused\n", "fused,Notes\n").replace("true\n", "true,\"slow, once\"\n"),
            format!("Shapes for Monday,,\n\n{clean}"),
            clean
                .replace("q_heads", "Q Heads")
                .replace("true", "TRUE")
                .replace("fp8", "FP8")
                .replace(",50,", ",50.0,"),
        ];
        for text in saved {
            assert_eq!(parse(&text).unwrap(), parse(&clean).unwrap(), "{text}");
        }
    }

    #[test]
    fn errors_name_the_line_and_the_cause() {
        let files = [
            String::new(),
            HEADER.into(),
            HEADER.replace(",kind", ""),
            format!("{HEADER},page_sise"),
            format!("{HEADER},window,window"),
            format!("{HEADER}\r\n\r\na,gqa,10,4,64,f16,1x9"),
            format!("{HEADER}\na,gqa,8,,64,f16,1x9"),
            format!("{HEADER}\na,sparse,8,2,64,f16,1x9"),
            format!("{HEADER}\na,gqa,8,2,64,f8,1x9"),
            format!("{HEADER}\na,gqa,8,2,64,f16,1x4,096"),
            format!("{HEADER}\na,gqa,8,2,64,f16,4096"),
            format!("{HEADER}\na,gqa,8,2,64,f16,99999999x1"),
            format!("{HEADER},window\na,gqa,8,2,64,f16,1x9,4.000"),
            format!("{HEADER},shared_prefix\na,gqa,8,2,64,f16,4x32,32"),
        ];
        insta::assert_snapshot!(files.map(|text| format!("{:#}", parse(&text).unwrap_err())).join("\n"));
    }
}
