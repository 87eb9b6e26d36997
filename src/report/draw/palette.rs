//! Colours that readers with any common colour blindness can tell apart.

use plotters::style::RGBColor;

pub const INK: RGBColor = RGBColor(0x1f, 0x29, 0x33);
pub const FAINT_INK: RGBColor = RGBColor(0x5f, 0x6b, 0x76);
pub const GRID: RGBColor = RGBColor(0xe1, 0xe5, 0xea);
pub const PANEL: RGBColor = RGBColor(0xf3, 0xf5, 0xf7);
pub const PAPER: RGBColor = RGBColor(0xff, 0xff, 0xff);

/// Okabe and Ito's palette, the most distinct first.
const CATEGORIES: [RGBColor; 8] = [
    RGBColor(0x00, 0x72, 0xb2),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0x56, 0xb4, 0xe9),
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x33, 0x33, 0x33),
    RGBColor(0xf0, 0xe4, 0x42),
];

pub fn category(index: usize) -> RGBColor {
    CATEGORIES[index % CATEGORIES.len()]
}

/// Whether the colour of this category has been used by an earlier one.
pub fn repeats(index: usize) -> bool {
    index >= CATEGORIES.len()
}

/// Grey for an idle link, then from light to dark as it fills, so that it reads without colour too.
pub fn load(share: f64) -> RGBColor {
    const RAMP: [RGBColor; 4] = [
        RGBColor(0xfe, 0xc4, 0x4f),
        RGBColor(0xf0, 0x80, 0x1f),
        RGBColor(0xc2, 0x3b, 0x22),
        RGBColor(0x5c, 0x0f, 0x4e),
    ];
    if share > 0.0 {
        RAMP[((share * RAMP.len() as f64).ceil() as usize).clamp(1, RAMP.len()) - 1]
    } else {
        RGBColor(0xc3, 0xca, 0xd2)
    }
}

/// The ink that reads best on a background.
pub fn ink_on(RGBColor(red, green, blue): RGBColor) -> RGBColor {
    let luma = 0.299 * f64::from(red) + 0.587 * f64::from(green) + 0.114 * f64::from(blue);
    if luma > 135.0 { INK } else { PAPER }
}
