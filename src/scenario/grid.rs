//! Every combination of a study's swept values.

use crate::names;

/// One flag's value.
#[derive(Clone, Debug)]
pub struct Setting {
    /// As in the file: `seq_len`.
    pub flag: String,
    /// The name under `set` or `env`.
    pub entry: Option<String>,
    pub value: String,
    /// The dotted key that an error blames.
    pub place: String,
}

impl Setting {
    /// What follows the flag on a command line.
    pub fn text(&self) -> String {
        match &self.entry {
            Some(entry) => format!("{entry}={}", self.value),
            None => self.value.clone(),
        }
    }

    pub fn name(&self) -> &str {
        self.entry.as_ref().unwrap_or(&self.flag)
    }

    fn is_named(&self, name: &str) -> bool {
        names::same(self.name(), name)
    }
}

/// One value of a sweep. A case holds several settings.
#[derive(Clone, Debug)]
pub struct Choice {
    pub label: String,
    pub settings: Vec<Setting>,
    pub place: String,
}

#[derive(Clone, Debug)]
pub struct Sweep {
    pub name: String,
    pub choices: Vec<Choice>,
}

/// The position of a choice in each sweep.
pub type Point = Vec<usize>;

#[derive(Clone, Debug, Default)]
pub struct Grid {
    fixed: Vec<Setting>,
    sweeps: Vec<Sweep>,
    /// These come last, and so stand even against a case.
    imposed: Vec<Setting>,
}

impl Grid {
    /// Adds a sweep in place of any with its name. One with a single choice is a fixed value.
    pub fn add(&mut self, sweep: Sweep) {
        self.sweeps.retain(|old| old.name != sweep.name);
        match sweep.choices.as_slice() {
            [only] => self.fixed.extend(only.settings.iter().cloned()),
            _ => self.sweeps.push(sweep),
        }
    }

    pub(super) fn impose(&mut self, setting: Setting) {
        self.sweeps.retain(|sweep| !setting.is_named(&sweep.name));
        self.imposed.push(setting);
    }

    /// The keys that take more than one value.
    pub fn sweeps(&self) -> &[Sweep] {
        &self.sweeps
    }

    /// The position of the sweep with this name.
    pub fn swept(&self, name: &str) -> Option<usize> {
        self.sweeps.iter().position(|sweep| sweep.name == name)
    }

    pub fn size(&self) -> usize {
        self.sweeps.iter().map(|sweep| sweep.choices.len()).fold(1, usize::saturating_mul)
    }

    /// Every point, with the last sweep changing fastest.
    pub fn points(&self) -> impl Iterator<Item = Point> {
        (0..self.size()).map(|mut index| {
            let mut point = vec![0; self.sweeps.len()];
            for (position, sweep) in point.iter_mut().zip(&self.sweeps).rev() {
                (*position, index) = (index % sweep.choices.len(), index / sweep.choices.len());
            }
            point
        })
    }

    pub fn choice(&self, point: &Point, sweep: usize) -> &Choice {
        &self.sweeps[sweep].choices[point[sweep]]
    }

    /// Every setting at a point. Of two with one name, the later stands.
    pub fn settings(&self, point: &Point) -> Vec<&Setting> {
        let swept = (0..self.sweeps.len()).flat_map(|sweep| &self.choice(point, sweep).settings);
        let mut settings: Vec<&Setting> = Vec::new();
        for setting in self.fixed.iter().chain(swept).chain(&self.imposed) {
            settings.retain(|earlier| !setting.is_named(earlier.name()));
            settings.push(setting);
        }
        settings
    }
}
