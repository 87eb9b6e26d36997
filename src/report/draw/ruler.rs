//! An axis: where values fall, and the densest round ticks whose labels keep apart.

use super::palette::{FAINT_INK, GRID};
use super::scene::{Anchor, LINE, Scene, text_width, widest};
use crate::report::Scale;
use crate::units::{Bytes, Time, significant};

pub struct Ruler {
    scale: Scale,
    /// The values at the two ends, and the pixels where they fall.
    values: (f64, f64),
    pixels: (f64, f64),
    ticks: Vec<(f64, String)>,
}

impl Scale {
    fn is_logarithmic(self) -> bool {
        !matches!(self, Self::Linear | Self::Percent)
    }

    /// Whether the value has a place on such an axis.
    pub(super) fn holds(self, value: f64) -> bool {
        const EXTREME: f64 = 1e30;
        value.abs() < EXTREME && (value > 1.0 / EXTREME || !self.is_logarithmic())
    }

    fn label(self, value: f64) -> String {
        match self {
            Self::Percent => format!("{}%", significant(value * 100.0)),
            Self::Bytes => Bytes(value as u64).to_string(),
            Self::Time => Time(value).to_string(),
            Self::Count => significant(value),
            Self::Linear | Self::Log => {
                let prefixes = [(1e12, 1e12, "T"), (1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k")];
                let (_, size, prefix) =
                    prefixes.into_iter().find(|prefix| value.abs() >= prefix.0).unwrap_or((0.0, 1.0, ""));
                format!("{}{prefix}", significant(value / size))
            }
        }
    }

    /// Round values that span `low..high`, fewer at each `level`.
    fn ticks(self, (low, high): (f64, f64), level: usize) -> Vec<f64> {
        let multiples = |low: f64, high: f64, step: f64| {
            ((low / step + 1e-9).floor() as i32..=(high / step - 1e-9).ceil() as i32)
                .map(move |n| f64::from(n) * step)
        };
        let one_two_five = |n: i32| [1.0, 2.0, 5.0][n.rem_euclid(3) as usize] * 10f64.powi(n.div_euclid(3));
        match self {
            Self::Linear | Self::Percent => {
                let finest = 3 * ((high - low).log10().floor() as i32 - 1);
                multiples(low, high, one_two_five(finest + level as i32)).collect()
            }
            Self::Log | Self::Time if level == 0 => {
                let rank = |value: f64| 3 * value.log10().floor() as i32;
                let all: Vec<f64> = (rank(low)..=rank(high) + 3).map(one_two_five).collect();
                let first = all.iter().rposition(|&tick| tick <= low).unwrap_or(0);
                let last = all.iter().position(|&tick| tick >= high).unwrap_or(all.len() - 1);
                all[first..=last].to_vec()
            }
            Self::Log | Self::Time => {
                multiples(low.log10(), high.log10(), level as f64).map(|n| 10f64.powf(n)).collect()
            }
            Self::Count => {
                let first = low.log2().ceil();
                multiples(0.0, high.log2() - first, (level + 1) as f64).map(|n| (first + n).exp2()).collect()
            }
            Self::Bytes => {
                multiples(low.log2(), high.log2(), one_two_five(level as i32)).map(f64::exp2).collect()
            }
        }
    }

    /// The least and greatest value that an axis for these values must show.
    fn extent(self, values: impl IntoIterator<Item = f64>) -> (f64, f64) {
        let start = if self.is_logarithmic() { (f64::INFINITY, 0.0) } else { (0.0, 0.0) };
        let held = values.into_iter().filter(|&value| self.holds(value));
        match held.fold(start, |(low, high): (f64, f64), value| (low.min(value), high.max(value))) {
            (low, _) if low.is_infinite() => (1.0, 8.0),
            (low, high) if self.is_logarithmic() && high < 2.0 * low => (low / 1.5, high * 1.5),
            (low, high) if high - low < 1e-12 && !self.is_logarithmic() => (low, 1.0),
            extent => extent,
        }
    }
}

impl Ruler {
    /// An axis from the pixel `left` to `right`.
    pub fn across(scale: Scale, values: impl IntoIterator<Item = f64>, (left, right): (f64, f64)) -> Self {
        let extent = scale.extent(values);
        // The last label hangs over the end of the axis.
        let overhang = text_width(&scale.label(extent.1)) / 2.0;
        Self::fitted(scale, extent, (left, right - overhang), |ruler| ruler.widest_label() + 16.0)
    }

    /// An axis from the pixel `bottom` up to `top`.
    pub fn upright(scale: Scale, values: impl IntoIterator<Item = f64>, (bottom, top): (f64, f64)) -> Self {
        Self::fitted(scale, scale.extent(values), (bottom, top), |_| 1.6 * LINE)
    }

    fn fitted(scale: Scale, extent: (f64, f64), pixels: (f64, f64), room: impl Fn(&Self) -> f64) -> Self {
        const SPARSEST: usize = 30;
        let roomy = |ruler: &Self| {
            let room = room(ruler);
            ruler.ticks.windows(2).all(|pair| (ruler.place(pair[1].0) - ruler.place(pair[0].0)).abs() >= room)
        };
        let at = |level| Self::with_ticks(scale, extent, pixels, scale.ticks(extent, level));
        (0..SPARSEST).map(at).find(roomy).unwrap_or_else(|| at(SPARSEST))
    }

    fn with_ticks(scale: Scale, (low, high): (f64, f64), pixels: (f64, f64), mut ticks: Vec<f64>) -> Self {
        let values = match (scale, ticks.first(), ticks.last()) {
            (Scale::Count | Scale::Bytes, ..) | (_, None, _) | (_, _, None) => {
                let slack = (high / low).powf(0.02);
                (low / slack, high * slack)
            }
            (_, Some(&first), Some(&last)) => (first, last),
        };
        let whole = |tick: f64| tick >= 1.0 || !matches!(scale, Scale::Count | Scale::Bytes);
        ticks.retain(|&tick| (values.0..=values.1).contains(&tick) && whole(tick));
        Self {
            scale,
            values,
            pixels,
            ticks: ticks.into_iter().map(|tick| (tick, scale.label(tick))).collect(),
        }
    }

    pub fn place(&self, value: f64) -> f64 {
        let spaced = |value: f64| if self.scale.is_logarithmic() { value.ln() } else { value };
        let share = (spaced(value) - spaced(self.values.0)) / (spaced(self.values.1) - spaced(self.values.0));
        self.pixels.0 + share * (self.pixels.1 - self.pixels.0)
    }

    pub fn ends(&self) -> (f64, f64) {
        self.pixels
    }

    pub fn widest_label(&self) -> f64 {
        widest(self.ticks.iter().map(|(_, label)| label.as_str()))
    }

    /// Draws grid lines from `top` to `bottom`, and the labels under them.
    pub fn draw_across(&self, scene: &mut Scene, (top, bottom): (f64, f64)) {
        for (value, label) in &self.ticks {
            let x = self.place(*value);
            scene.path(vec![(x, top), (x, bottom)], GRID, 1.0);
            scene.text(label, (x, bottom + 0.8 * LINE), Anchor::Middle, FAINT_INK);
        }
        scene.path(vec![(self.pixels.0, bottom), (self.pixels.1, bottom)], FAINT_INK, 1.0);
        scene.top = bottom + 1.4 * LINE;
    }

    /// Draws grid lines from `left` to `right`, and the labels before them.
    pub fn draw_upright(&self, scene: &mut Scene, (left, right): (f64, f64)) {
        for (value, label) in &self.ticks {
            let y = self.place(*value);
            scene.path(vec![(left, y), (right, y)], GRID, 1.0);
            scene.text(label, (left - 8.0, y), Anchor::Right, FAINT_INK);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(scale: Scale, values: [f64; 2], width: f64) -> Vec<String> {
        Ruler::across(scale, values, (0.0, width)).ticks.into_iter().map(|(_, label)| label).collect()
    }

    #[test]
    fn ticks_are_round_and_carry_their_unit() {
        assert_eq!(labels(Scale::Bytes, [8.0, 8e9], 350.0), ["1 KiB", "1 MiB", "1 GiB"]);
        assert_eq!(labels(Scale::Time, [2e-5, 5e-3], 350.0), ["10 us", "100 us", "1 ms", "10 ms"]);
        assert_eq!(labels(Scale::Count, [8.0, 4096.0], 160.0), ["8", "128", "2048"]);
        assert_eq!(labels(Scale::Percent, [0.3, 0.97], 200.0), ["0%", "50%", "100%"]);
    }
}
