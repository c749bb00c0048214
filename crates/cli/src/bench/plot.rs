//! A bar chart of each case's share of the read limit.

use super::Measurement;
use crate::output::xml;

const ROW: usize = 22;
const TOP: usize = 64;
/// The width of a bar at the read limit.
const FULL_BAR: f64 = 420.0;
const NOTE_WIDTH: f64 = 150.0;
/// A generous mean width of a character.
const CHARACTER: usize = 8;

pub fn svg(title: &str, measurements: &[Measurement]) -> String {
    let share = |case: &Measurement| case.share_of_read_limit.unwrap_or(0.0).max(0.0);
    let left = 24 + CHARACTER * measurements.iter().map(|case| case.name.chars().count()).max().unwrap_or(0);
    let longest = FULL_BAR * measurements.iter().map(share).fold(1.0, f64::max);
    let (width, bottom) = (left as f64 + longest + NOTE_WIDTH, TOP + ROW * measurements.len());
    let row = |(index, case): (usize, &Measurement)| {
        let (y, bar, percent) = (TOP + ROW * index, FULL_BAR * share(case), 100.0 * share(case));
        let (name, baseline, note_x) = (xml(&case.name), y + 15, left as f64 + longest + 10.0);
        format!(
            "<text x=\"{}\" y=\"{baseline}\" text-anchor=\"end\">{name}</text>\n\
             <rect x=\"{left}\" y=\"{}\" width=\"{bar:.1}\" height=\"15\" fill=\"#2a78b8\"/>\n\
             <text x=\"{note_x:.1}\" y=\"{baseline}\">{percent:.0}%, {:.1} µs</text>\n",
            left - 8,
            y + 3,
            case.microseconds,
        )
    };
    let rows: String = measurements.iter().enumerate().map(row).collect();
    let (limit, height, title) = (left as f64 + FULL_BAR, bottom + 16, xml(title));
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width:.0}\" height=\"{height}\" viewBox=\"0 0 {width:.0} {height}\" \
         font-family=\"sans-serif\" font-size=\"13\" fill=\"#222\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n\
         <text x=\"16\" y=\"26\" font-size=\"15\" font-weight=\"bold\">Decode attention on {title}</text>\n\
         <text x=\"{limit}\" y=\"{}\" text-anchor=\"middle\">the speed of only reading the cache</text>\n\
         {rows}\
         <path d=\"M{limit} {}V{bottom}\" stroke=\"#222\" stroke-dasharray=\"4 3\"/>\n\
         </svg>\n",
        TOP - 10,
        TOP - 4,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bars_follow_shares_and_names_stay_text() {
        let cases = [("a<b>&c", 10.0), ("fast", 4.0)]
            .map(|(name, time)| Measurement::new(name.into(), 1 << 20, 1e6, time, Some(5.0)));
        insta::assert_snapshot!(svg("a \"GPU\"", &cases));
    }
}
