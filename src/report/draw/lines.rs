//! Curves, with their intervals and measured points.

use plotters::style::{Color, RGBColor};

use super::palette::{self, FAINT_INK};
use super::ruler::Ruler;
use super::scene::{Anchor, LINE, MARGIN, Point, Scene, Swatch};
use crate::report::{Lines, Series};

const BAND_OPACITY: f64 = 0.14;
/// A longer line is a smooth curve, and its points are not marked.
const MOST_MARKED: usize = 16;

struct Pen {
    colour: RGBColor,
    dashed: bool,
    marker: Option<usize>,
}

pub fn draw(plot: &Lines, scene: &mut Scene) {
    let pens = pens(&plot.series);
    legend(&plot.series, &pens, scene);
    scene.caption(&plot.y.label, Anchor::Left);
    let top = scene.top + 0.7 * LINE;
    let bottom = top + (scene.width * 0.38).max(240.0);
    let points: Vec<Point> = plot.series.iter().flat_map(extremes).collect();
    let y = Ruler::upright(plot.y.scale, points.iter().map(|point| point.1), (bottom, top));
    let left = MARGIN + y.widest_label() + 8.0;
    let x = Ruler::across(plot.x.scale, points.iter().map(|point| point.0), (left, scene.right()));
    y.draw_upright(scene, x.ends());
    x.draw_across(scene, (top, bottom));
    scene.caption(&plot.x.label, Anchor::Middle);

    let placed = |points: &[Point]| -> Vec<Point> {
        let held = points.iter().filter(|point| plot.x.scale.holds(point.0) && plot.y.scale.holds(point.1));
        held.map(|point| (x.place(point.0), y.place(point.1))).collect()
    };
    for (series, pen) in plot.series.iter().zip(&pens).filter(|(series, _)| !series.band.is_empty()) {
        scene.polygon(placed(&outline(series)), pen.colour.mix(BAND_OPACITY));
    }
    for (series, pen) in plot.series.iter().zip(&pens) {
        let line = placed(&series.line);
        if let Some(shape) = pen.marker {
            line.iter().for_each(|&point| scene.marker(shape, point, pen.colour));
        }
        scene.curve(line, pen.colour, pen.dashed);
        placed(&series.measured).into_iter().for_each(|point| scene.marker(0, point, pen.colour));
    }
}

/// Where there are measurements, only they are drawn as points.
fn pens(all: &[Series]) -> Vec<Pen> {
    let unmeasured = all.iter().all(|series| series.measured.is_empty());
    let pen = |(position, series): (usize, &Series)| {
        if series.reference {
            return Pen { colour: FAINT_INK, dashed: true, marker: None };
        }
        let index = all[..position].iter().filter(|earlier| !earlier.reference).count();
        let marked = series.line.len() == 1 || (unmeasured && series.line.len() <= MOST_MARKED);
        Pen {
            colour: palette::category(index),
            dashed: palette::repeats(index),
            marker: marked.then_some(index),
        }
    };
    all.iter().enumerate().map(pen).collect()
}

fn legend(all: &[Series], pens: &[Pen], scene: &mut Scene) {
    let mut entries = Vec::new();
    for (series, &Pen { colour, dashed, marker }) in all.iter().zip(pens) {
        let swatch = if series.line.is_empty() && !series.measured.is_empty() {
            Swatch::Marker(colour)
        } else {
            Swatch::Line { colour, dashed, marker }
        };
        entries.push((series.name.as_str(), swatch));
    }
    if all.iter().any(|series| !series.line.is_empty() && !series.measured.is_empty()) {
        entries.push(("measured", Swatch::Marker(FAINT_INK)));
    }
    if all.iter().any(|series| !series.band.is_empty()) {
        entries.push(("90% interval", Swatch::Block(FAINT_INK.mix(1.5 * BAND_OPACITY))));
    }
    scene.legend(entries);
}

/// The band's lower edge, then its upper edge backwards.
fn outline(series: &Series) -> Vec<Point> {
    let low = series.band.iter().map(|&(x, low, _)| (x, low));
    low.chain(series.band.iter().rev().map(|&(x, _, high)| (x, high))).collect()
}

fn extremes(series: &Series) -> impl Iterator<Item = Point> {
    series.line.iter().chain(&series.measured).copied().chain(outline(series))
}
