//! Slurm's host lists, such as `gpu[01-04,09],rack[1-2]n[1-3]`.

use crate::error::{Error, Result};

const MOST_NAMES: usize = 1 << 18;
const LONGEST_NAME: usize = 255;

/// The names in a host list, in order.
pub fn expand(list: &str) -> Result<Vec<String>> {
    let mut names = Vec::new();
    let mut depth = 0;
    let items = list.split(|c: char| {
        depth += i32::from(c == '[') - i32::from(c == ']');
        depth == 0 && (c == ',' || c.is_whitespace())
    });
    for item in items.filter(|item| !item.is_empty()) {
        names.extend(expand_item(item, MOST_NAMES - names.len())?);
    }
    Ok(names)
}

fn expand_item(item: &str, room: usize) -> Result<Vec<String>> {
    let malformed = || {
        let shown: String = item.chars().take(60).collect();
        Error::new(format!("`{shown}` is not a host list"))
            .fix("write ranges in brackets, low to high, as in `gpu[01-04,09]`")
    };
    let too_large = || {
        Error::new(format!(
            "a host list may have {MOST_NAMES} names of {LONGEST_NAME} characters, and this has more"
        ))
        .fix("check its ranges")
    };
    let mut names = vec![String::new()];
    let mut rest = item;
    while let Some((text, tail)) = rest.split_once('[') {
        let (inside, after) = tail.split_once(']').filter(|_| !text.contains(']')).ok_or_else(malformed)?;
        let mut numbers = Vec::new();
        for range in inside.split(',').map(str::trim) {
            let (low, high) = range.split_once('-').unwrap_or((range, range));
            let bounds = low.parse::<u64>().ok().zip(high.parse::<u64>().ok());
            let (first, last) = bounds.filter(|(first, last)| first <= last).ok_or_else(malformed)?;
            let too_many = last - first >= (room / names.len() - numbers.len()) as u64;
            if too_many || names[0].len() + text.len() + low.len() > LONGEST_NAME {
                return Err(too_large());
            }
            numbers.extend((first..=last).map(|number| format!("{text}{number:0width$}", width = low.len())));
        }
        names = names
            .iter()
            .flat_map(|name| numbers.iter().map(move |number| format!("{name}{number}")))
            .collect();
        rest = after;
    }
    if rest.contains(']') {
        return Err(malformed());
    }
    if room == 0 || rest.len() > LONGEST_NAME {
        return Err(too_large());
    }
    Ok(names.into_iter().map(|name| name + rest).collect())
}

/// A host list that expands to `names`, in their order. They must be [plain](is_plain).
pub fn compress(names: &[impl AsRef<str>]) -> String {
    compress_with(names, "")
}

/// The same, with `suffix` after every name.
pub fn compress_with(names: &[impl AsRef<str>], suffix: &str) -> String {
    let parts: Vec<(&str, &str)> = names.iter().map(|name| stem_and_digits(name.as_ref())).collect();
    let follows = |a: &&str, b: &&str| {
        a.parse::<u64>().is_ok_and(|number| format!("{:0width$}", number + 1, width = a.len()) == *b)
    };
    let range = |run: &[&str]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run.concat(),
    };
    let item = |alike: &[(&str, &str)]| {
        let (stem, numbers) = (alike[0].0, alike.iter().map(|part| part.1).collect::<Vec<_>>());
        match numbers[..] {
            [only] => format!("{stem}{only}{suffix}"),
            _ => format!(
                "{stem}[{}]{suffix}",
                numbers.chunk_by(follows).map(range).collect::<Vec<_>>().join(",")
            ),
        }
    };
    parts
        .chunk_by(|a, b| a.0 == b.0 && !a.1.is_empty() && !b.1.is_empty())
        .map(item)
        .collect::<Vec<_>>()
        .join(",")
}

/// Whether a name stands for itself in a host list.
pub fn is_plain(name: &str) -> bool {
    (1..LONGEST_NAME).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn stem_and_digits(name: &str) -> (&str, &str) {
    const MOST_DIGITS: usize = 18;
    name.split_at(name.len() - name.bytes().rev().take_while(u8::is_ascii_digit).count().min(MOST_DIGITS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_keep_their_padding_and_multiply() {
        assert_eq!(expand("a[08-10],b").unwrap(), ["a08", "a09", "a10", "b"]);
        assert_eq!(expand("r[1-2]n[1,3].x").unwrap(), ["r1n1.x", "r1n3.x", "r2n1.x", "r2n3.x"]);
    }

    #[test]
    fn compressing_undoes_expanding() {
        for list in ["a[08-10,12],b,c7", "n[9-11,1],n", "r1n[1-2],r2n1"] {
            assert_eq!(compress(&expand(list).unwrap()), list);
        }
    }

    #[test]
    fn broken_and_endless_lists_are_refused() {
        for list in ["a[1-", "a]", "a[3-1]", "a[]", "a[0-99999999999]", "a[0-999]b[0-999]"] {
            assert!(expand(list).is_err(), "{list}");
        }
    }
}
