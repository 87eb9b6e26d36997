//! The NVLink and Infinity Fabric wiring of the usual boards.

use crate::catalog::Board;
use crate::error::{Error, Result};

/// The DGX-1's hybrid cube mesh, as `nvidia-smi topo -m` shows it: two GPUs and their links.
#[rustfmt::skip]
const CUBE_MESH: [(u32, u32, u32); 16] = [
    (0, 3, 2), (0, 4, 2), (1, 2, 2), (1, 5, 2), (2, 3, 2), (4, 7, 2), (5, 6, 2), (6, 7, 2),
    (0, 1, 1), (0, 2, 1), (1, 3, 1), (2, 6, 1), (3, 7, 1), (4, 5, 1), (4, 6, 1), (5, 7, 1),
];

/// Four MI250X packages, as the LUMI and Frontier user guides draw them.
#[rustfmt::skip]
const MI250X: [(u32, u32, u32); 12] = [
    (0, 1, 4), (2, 3, 4), (4, 5, 4), (6, 7, 4), (0, 6, 2), (2, 4, 2),
    (0, 2, 1), (1, 3, 1), (1, 5, 1), (3, 7, 1), (4, 6, 1), (5, 7, 1),
];

/// Each link of a board of `gpus` GPUs with `links` links each: a GPU, its peer (`None` for the
/// NVSwitch) and how many links join them. AMD's boards give a pair one link however few the GPUs.
pub(super) fn links(
    board: Board,
    gpus: u32,
    links: u32,
    is_amd: bool,
) -> Result<Vec<(u32, Option<u32>, f64)>> {
    let all = f64::from(links);
    let fixed = |wiring: &[(u32, u32, u32)]| {
        if gpus > 8 {
            return Err(Error::new(format!("a {board} board has at most 8 GPUs, not {gpus}"))
                .fix("choose another `interconnect`, or list the links")
                .key("node.gpus"));
        }
        Ok(wiring
            .iter()
            .filter(|link| link.1 < gpus)
            .map(|&(a, b, links)| (a, Some(b), f64::from(links)))
            .collect())
    };
    match board {
        Board::Pcie => Ok(Vec::new()),
        Board::NvSwitch => Ok((0..gpus).map(|gpu| (gpu, None, all)).collect()),
        Board::BridgedPairs => Ok((0..gpus / 2).map(|pair| (2 * pair, Some(2 * pair + 1), all)).collect()),
        Board::Mesh => {
            let share = all / f64::from(gpus.max(2) - 1);
            let per_pair = if is_amd { share.min(1.0) } else { share };
            Ok((0..gpus).flat_map(|a| (a + 1..gpus).map(move |b| (a, Some(b), per_pair))).collect())
        }
        Board::CubeMesh => fixed(&CUBE_MESH),
        Board::InfinityFabric => fixed(&MI250X),
    }
}
