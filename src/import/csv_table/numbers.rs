//! Numbers with either decimal mark, and with or without thousands separators.

/// Separators that only ever group thousands.
const SPACERS: [char; 5] = [' ', '\'', '’', '_', '\u{2009}'];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DecimalMark {
    Point,
    Comma,
}

impl DecimalMark {
    /// The mark of a table: the one that most of its numbers leave no doubt about.
    pub fn used_in<'a>(cells: impl Iterator<Item = &'a str>, delimiter: u8) -> Option<Self> {
        let vote = |cell| match (Self::Point.read(cell), Self::Comma.read(cell)) {
            (Some(_), None) => 1,
            (None, Some(_)) => -1,
            _ => 0,
        };
        match cells.map(vote).sum::<i64>() {
            1.. => Some(Self::Point),
            0 => (delimiter == b',').then_some(Self::Point),
            _ => Some(Self::Comma),
        }
    }

    fn read(self, cell: &str) -> Option<f64> {
        let (mark, thousands) = if self == Self::Point { ('.', ',') } else { (',', '.') };
        let (whole, fraction) = cell.split_once(mark).unwrap_or((cell, ""));
        let groups: Vec<&str> = whole.split(|c| c == thousands || SPACERS.contains(&c)).collect();
        let (first, rest) = groups.split_first()?;
        let leads = (1..=3).contains(&first.len()) && !first.starts_with('0');
        if !rest.is_empty() && (!leads || rest.iter().any(|group| group.len() != 3)) {
            return None;
        }
        let point = if fraction.is_empty() { "" } else { "." };
        format!("{}{point}{fraction}", groups.concat()).parse().ok().filter(|number: &f64| number.is_finite())
    }
}

/// A number that is finite and not negative, or else a cause and a fix.
pub fn parse(cell: &str, mark: Option<DecimalMark>) -> Result<f64, (&'static str, &'static str)> {
    let number = match (DecimalMark::Point.read(cell), DecimalMark::Comma.read(cell), mark) {
        (None, None, _) => return Err(("is not a number", "write digits alone, as in `12.5`")),
        (Some(point), Some(comma), None) if point != comma => {
            return Err((
                "has a mark that could mean decimals or thousands",
                "save the file with commas between cells, decimal points and no thousands separators",
            ));
        }
        (_, Some(number), Some(DecimalMark::Comma)) | (Some(number), ..) | (_, Some(number), _) => number,
    };
    if number < 0.0 { Err(("is negative", "correct it, or remove the row")) } else { Ok(number.abs()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_doubtful_number_follows_the_rest_of_its_table() {
        let read = |other| parse("1.024", DecimalMark::used_in(["1.024", other].into_iter(), b';'));
        assert_eq!(read("7,5"), Ok(1024.0));
        assert_eq!(read("1.048.576"), Ok(1024.0));
        assert_eq!(read("7.5"), Ok(1.024));
        assert!(read("7").is_err());
    }
}
