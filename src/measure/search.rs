//! Where a CUDA library may be: on the loader's path, or where pip put it for PyTorch.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// The paths to try for a library with these file names, best first. Python is asked only if
/// the loader's own search fails.
pub fn candidates<'a>(names: &'a [&str]) -> impl Iterator<Item = PathBuf> + 'a {
    let by_pip = std::iter::once_with(site_packages).flatten().flat_map(|site| wheel_folders(&site));
    let installed =
        ["NCCL_HOME", "CUDA_HOME", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let installed = installed
        .chain([PathBuf::from("/usr/local/cuda")])
        .flat_map(|root| [root.join("lib"), root.join("lib64")]);
    names.iter().map(PathBuf::from).chain(by_pip.chain(installed).flat_map(|folder| within(&folder, names)))
}

/// The files of these names in a folder.
pub fn within(folder: &Path, names: &[&str]) -> Vec<PathBuf> {
    names.iter().map(|name| folder.join(name)).filter(|path| path.is_file()).collect()
}

/// The import path of the user's Python, without the current folder.
fn site_packages() -> Vec<PathBuf> {
    let ask = |python| {
        let script = "import sys; print(*filter(None, sys.path), sep='\\n')";
        let output = Command::new(python).args(["-c", script]).stdin(Stdio::null()).output().ok()?;
        Some(String::from_utf8(output.stdout).ok()?.lines().map(PathBuf::from).collect())
    };
    ["python3", "python"].into_iter().find_map(ask).unwrap_or_default()
}

/// NVIDIA's wheels install to `nvidia/<package>/lib`, and older PyTorch to `torch/lib`.
fn wheel_folders(site: &Path) -> Vec<PathBuf> {
    let packages = fs::read_dir(site.join("nvidia")).into_iter().flatten().flatten();
    let mut folders: Vec<PathBuf> = packages.map(|package| package.path().join("lib")).collect();
    folders.sort();
    folders.push(site.join("torch/lib"));
    folders
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_library_of_a_pip_wheel_is_found() {
        let site = tempfile::tempdir().unwrap();
        let library = site.path().join("nvidia/nccl/lib/libnccl.so.2");
        fs::create_dir_all(library.parent().unwrap()).unwrap();
        fs::write(&library, "").unwrap();
        let folders = wheel_folders(site.path());
        let found: Vec<_> =
            folders.iter().flat_map(|folder| within(folder, &["libnccl.so", "libnccl.so.2"])).collect();
        assert_eq!(found, [library]);
    }
}
