//! The support table in `docs/cells.md`.

use crate::matrix::{Library, Matrix, listed};

pub fn table(matrix: &Matrix) -> String {
    let cells = matrix.cells();
    let mut table = format!("| CUDA | {} | {} | SMs |", Library::Nvrtc, Library::Cublaslt);
    table.extend(matrix.platforms.keys().rev().map(|platform| format!(" NCCL on {platform} |")));
    table += &format!("\n|{}\n", "---|".repeat(4 + matrix.platforms.len()));
    for toolkit in &matrix.cuda {
        let sms = listed(toolkit.sms.iter().map(|&sm| toolkit.target(sm)));
        table += &format!("| {} | {} | {} | {sms} |", toolkit.version, toolkit.nvrtc, toolkit.cublaslt);
        for platform in matrix.platforms.keys().rev() {
            let gpus = || cells.iter().filter(|cell| cell.platform == *platform).flat_map(|cell| &cell.gpu);
            let exists = |nccl: &&String| gpus().any(|gpu| gpu.toolkit == *toolkit && gpu.nccl == **nccl);
            let bold =
                |nccl: &String| if *nccl == toolkit.nccl[0] { format!("**{nccl}**") } else { nccl.clone() };
            let versions = listed(toolkit.nccl.iter().filter(exists).map(bold));
            table += &format!(" {} |", if versions.is_empty() { "no cells" } else { &versions });
        }
        table.push('\n');
    }
    table
}
