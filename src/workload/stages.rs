//! Dividing a model's layers among pipeline stages.

use super::Layout;
use super::kernels::Pass;
use super::model::{Model, Part, PerPart};
use super::options::Framework;

/// Consecutive pipeline ranks that hold the same parts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stage {
    pub parts: PerPart<u32>,
    /// The first of the ranks.
    pub rank: u32,
    pub ranks: u32,
}

impl Stage {
    /// The sum of a quantity over every part that the stage holds.
    pub fn sum(&self, of: impl Fn(Part) -> f64) -> f64 {
        self.held().map(|part| f64::from(self.parts[part]) * of(part)).sum()
    }

    /// The kinds of part that it holds, in forward order.
    pub fn held(&self) -> impl DoubleEndedIterator<Item = Part> {
        Part::ALL.into_iter().filter(|&part| self.parts[part] > 0)
    }

    pub fn layers(&self) -> u32 {
        self.parts[Part::Dense] + self.parts[Part::Sparse]
    }
}

/// Layers are spread evenly, and those left over go to the middle, since the first stage also has
/// the embedding and the last the head. PyTorch trainers also count the head's cost in layers.
pub fn divide(model: &Model, passes: &PerPart<Pass>, layout: &Layout) -> Vec<Stage> {
    let (pp, counts, layers) = (layout.pp, model.counts(), model.layers());
    let alternate = model.transformer().and_then(|shape| shape.experts).is_some_and(|e| e.alternate);
    let dense_among_first = |count: u32| {
        if alternate {
            (count * counts[Part::Dense]).div_ceil(layers)
        } else {
            count.min(counts[Part::Dense])
        }
    };
    let last = if layout.framework == Framework::Pytorch && pp > 1 {
        let head = passes[Part::Head].flops / passes[Part::Dense].flops.max(passes[Part::Sparse].flops);
        ((f64::from(layers) + head) / f64::from(pp) - head).round() as u32
    } else {
        layers / pp
    };
    let others = (pp - 1).max(1);
    let (each, extra) = ((layers - last) / others, (layers - last) % others);
    let (mut stages, mut placed) = (Vec::<Stage>::new(), 0);
    for rank in 0..pp {
        let (is_first, is_last) = (rank == 0, rank == pp - 1);
        let held = if is_last { last } else { each + u32::from(rank + extra >= others) };
        let held_dense = dense_among_first(placed + held) - dense_among_first(placed);
        placed += held;
        let [embedding, head] = [(is_first, Part::Embedding), (is_last, Part::Head)]
            .map(|(is, part)| u32::from(is) * counts[part]);
        let parts = PerPart([embedding, held_dense, held - held_dense, head]);
        match stages.last_mut() {
            Some(stage) if stage.parts == parts => stage.ranks += 1,
            _ => stages.push(Stage { parts, rank, ranks: 1 }),
        }
    }
    stages
}
