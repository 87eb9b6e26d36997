//! Writing a scenario's results. A ledger of checksums tells ringcast's own files from anyone else's.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use crate::cli::files;
use crate::error::{Error, Result};

/// A file's name in the folder, and its contents.
pub type Draft = (String, Vec<u8>);

/// Writes every draft, or none if one would replace a file that is not as `scenario` last left it.
/// Returns notes on what became of the earlier results.
pub fn write(folder: &Path, scenario: &str, drafts: &[Draft]) -> Result<Vec<String>> {
    let ledger = folder.join(format!(".{scenario}.ringcast"));
    let old: BTreeSet<String> =
        fs::read_to_string(&ledger).unwrap_or_default().lines().map(str::to_owned).collect();
    let ours =
        |name: &str| fs::read(folder.join(name)).is_ok_and(|contents| old.contains(&entry(name, &contents)));

    let changed =
        |(name, contents): &&Draft| folder.join(name).exists() && !files::holds(&folder.join(name), contents);
    let replaced: Vec<&Draft> = drafts.iter().filter(changed).collect();
    if let Some((name, _)) = replaced.iter().find(|(name, _)| !folder.join(name).is_file() || !ours(name)) {
        return Err(Error::new("this file is in the way, and ringcast did not write it as it stands")
            .fix("move it, or choose another folder with --out")
            .origin(folder.join(name).display().to_string()));
    }
    let named = old.iter().filter_map(|line| Some((line, line.split_once(' ')?.1)));
    let stale: Vec<_> =
        named.filter(|(_, name)| drafts.iter().all(|draft| draft.0 != *name) && ours(name)).collect();

    // Until every file is written the ledger vouches for old and new, so an interrupted run can be repeated.
    let mut new: BTreeSet<String> = drafts.iter().map(|(name, contents)| entry(name, contents)).collect();
    new.extend(stale.iter().map(|(line, _)| (*line).clone()));
    let record = |lines: Vec<&String>| {
        files::write(
            &ledger,
            lines.into_iter().flat_map(|line| [line, "\n"]).collect::<String>().as_bytes(),
            true,
        )
    };
    record(old.union(&new).collect())?;
    drafts.iter().try_for_each(|(name, contents)| files::write(&folder.join(name), contents, true))?;
    record(new.iter().collect())?;

    let mut notes = Vec::new();
    if !replaced.is_empty() {
        notes.push(format!("replaced {} of the files that an earlier run wrote", replaced.len()));
    }
    if !stale.is_empty() {
        let names: Vec<&str> = stale.iter().map(|(_, name)| *name).collect();
        notes.push(format!("left from an earlier run, and not part of this one: {}", names.join(", ")));
    }
    Ok(notes)
}

fn entry(name: &str, contents: &[u8]) -> String {
    format!("{:08x} {name}", crc32fast::hash(contents))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drafts(files: &[(&str, &str)]) -> Vec<Draft> {
        files.iter().map(|(name, text)| ((*name).to_owned(), text.as_bytes().to_vec())).collect()
    }

    #[test]
    fn earlier_results_are_replaced_or_left_with_a_note() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(write(folder.path(), "s", &drafts(&[("a", "1"), ("b", "1")])), Ok(Vec::new()));
        let notes = write(folder.path(), "s", &drafts(&[("a", "2")])).unwrap();
        assert!(notes[0].starts_with("replaced 1") && notes[1].ends_with(": b"), "{notes:?}");
        write(folder.path(), "s", &drafts(&[("b", "3")])).unwrap();
        assert_eq!(fs::read(folder.path().join("b")).unwrap(), b"3");
    }

    #[test]
    fn an_edited_result_stops_the_whole_run() {
        let folder = tempfile::tempdir().unwrap();
        write(folder.path(), "s", &drafts(&[("a", "1"), ("b", "1")])).unwrap();
        fs::write(folder.path().join("b"), "my notes").unwrap();
        assert!(write(folder.path(), "s", &drafts(&[("a", "2"), ("b", "2")])).is_err());
        assert_eq!(
            ["a", "b"].map(|name| fs::read_to_string(folder.path().join(name)).unwrap()),
            ["1", "my notes"]
        );
    }
}
