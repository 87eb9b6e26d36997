//! Rebuilds a node's PCIe tree and NVLinks from the distances between its devices.
//!
//! Devices no farther apart than NODE share a CPU, those within PHB a host bridge, those within
//! PXB a tree of switches and those at PIX one switch. An NVLink cell hides the PCIe distance of its
//! pair, which then follows from their distances to the NICs and from their CPU affinity.

use super::matrix::{Distance, Matrix};
use super::wiring::{Device, Nic, Wiring};
use crate::catalog::Cpu;

/// The node that a matrix describes. `pcie_only` is the same node's `topo -mp`, if given.
pub fn wiring(matrix: &Matrix, pcie_only: Option<&Matrix>) -> Wiring {
    let mut wiring = Wiring::new(matrix.header.clone(), matrix.gpus);
    wiring.nics =
        matrix.labels[matrix.gpus..].iter().map(|name| Nic { name: name.clone(), rate: None }).collect();
    link_gpus(matrix, &mut wiring);
    // Grace lists each GPU's memory among the NUMA nodes.
    let is_grace = matrix.numa.iter().flatten().any(|nodes| nodes.contains(','));
    wiring.cpu = is_grace.then_some(Cpu::Arm);
    let mut tree = Tree { matrix: pcie_only.unwrap_or(matrix), wiring, switches: 0, bridges: 0, misfits: 0 };
    let everything: Vec<usize> = (0..matrix.devices()).collect();
    for (cpu, members) in tree.groups(&everything, Distance::Node).iter().enumerate() {
        tree.fill_cpu(Device::Cpu(cpu), members);
    }
    let Tree { mut wiring, misfits, .. } = tree;
    if misfits > 0 {
        wiring.warnings.push(format!(
            "no PCIe tree gives every cell of this matrix, so {misfits} pairs are placed farther apart than it says"
        ));
    }
    if !matrix.cut_off.is_empty() {
        wiring.warnings.push(format!(
            "the matrix is cut off at the row of {}; the missing cells follow from the other rows where they can, and are assumed otherwise",
            matrix.cut_off[0]
        ));
    }
    wiring
}

/// A matrix shows a switch as, for every pair, the lesser of the two GPUs' counts. So it shows a
/// full mesh too, but a mesh would need more links than any GPU has.
fn link_gpus(matrix: &Matrix, wiring: &mut Wiring) {
    const MOST_LINKS_OF_A_GPU: u32 = 18;
    let pairs = || matrix.pairs().filter(|&(_, b, _)| b < matrix.gpus);
    let mut known = pairs().filter_map(|(.., distance)| distance);
    let uniform = known.next().filter(|first| known.all(|other| other == *first)).and_then(Distance::nvlinks);
    let between = |a, b| matrix.distance(a, b).map_or(uniform, Distance::nvlinks).unwrap_or(0);
    let most = |a: usize| (0..matrix.gpus).filter(|&b| b != a).map(|b| between(a, b)).max().unwrap_or(0);
    let own: Vec<u32> = (0..matrix.gpus).map(most).collect();
    let links = own.iter().copied().max().unwrap_or(0);
    let is_too_many = match own.iter().filter(|&&links| links > 0).count() {
        linked @ 3.. => links.saturating_mul((linked as u32 - 1).max(3)) > MOST_LINKS_OF_A_GPU,
        _ => matrix.gpus == 2 && links >= MOST_LINKS_OF_A_GPU,
    };
    wiring.peers = if is_too_many && pairs().all(|(a, b, _)| between(a, b) == own[a].min(own[b])) {
        own.into_iter().enumerate().map(|(gpu, links)| ((gpu, Device::NvSwitch), links)).collect()
    } else {
        pairs().map(|(a, b, _)| ((a, Device::Gpu(b)), between(a, b))).collect()
    };
    wiring.peers.retain(|_, links| *links > 0);
}

/// Why two devices are put in one group, strongest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Basis {
    Cell(Distance),
    BothCutOff,
    Affinity,
}

struct Tree<'a> {
    matrix: &'a Matrix,
    wiring: Wiring,
    switches: usize,
    bridges: usize,
    misfits: usize,
}

impl Tree<'_> {
    fn fill_cpu(&mut self, cpu: Device, members: &[usize]) {
        for members in self.groups(members, Distance::Phb) {
            let slots = self.groups(&members, Distance::Pxb);
            let parent = if slots.len() == 1 { cpu } else { self.bridge_under(cpu) };
            slots.iter().for_each(|members| self.fill_slot(parent, members));
        }
    }

    /// Hangs devices that are no farther apart than PXB from one port of a CPU or host bridge.
    fn fill_slot(&mut self, parent: Device, members: &[usize]) {
        if let [only] = members {
            return self.wiring.attach(self.device(*only), parent);
        }
        let top = self.switch_under(parent);
        let groups = self.groups(members, Distance::Pix);
        for group in &groups {
            let switch = if groups.len() == 1 { top } else { self.switch_under(top) };
            group.iter().for_each(|&member| self.wiring.attach(self.device(member), switch));
        }
    }

    fn bridge_under(&mut self, cpu: Device) -> Device {
        let bridge = Device::Bridge(self.bridges);
        self.bridges += 1;
        self.wiring.attach(bridge, cpu);
        bridge
    }

    fn switch_under(&mut self, parent: Device) -> Device {
        let switch = Device::Switch(self.switches);
        self.switches += 1;
        self.wiring.attach(switch, parent);
        switch
    }

    fn device(&self, index: usize) -> Device {
        index.checked_sub(self.matrix.gpus).map_or(Device::Gpu(index), Device::Nic)
    }

    fn pcie(&self, a: usize, b: usize) -> Option<Distance> {
        self.matrix.distance(a, b).filter(|distance| distance.nvlinks().is_none())
    }

    /// Parts `members` into groups in which no known distance is above `most`, nearest pairs first.
    fn groups(&mut self, members: &[usize], most: Distance) -> Vec<Vec<usize>> {
        let pairs =
            members.iter().enumerate().flat_map(|(i, &a)| members[i + 1..].iter().map(move |&b| (a, b)));
        let ranked = pairs.filter_map(|(a, b)| match self.pcie(a, b) {
            Some(distance) => (distance <= most).then_some((Basis::Cell(distance), a, b)),
            None if most < Distance::Node || !self.may_share_cpu(a, b) => None,
            None if self.matrix.distance(a, b).is_none() => Some((Basis::BothCutOff, a, b)),
            None => Some((Basis::Affinity, a, b)),
        });
        let mut ranked: Vec<_> = ranked.collect();
        ranked.sort_unstable();
        let mut groups: Vec<Vec<usize>> = members.iter().map(|&member| vec![member]).collect();
        for (basis, a, b) in ranked {
            let home = |device| groups.iter().position(|group| group.contains(&device));
            let Some((i, j)) = home(a).zip(home(b)).filter(|(i, j)| i != j) else { continue };
            let too_far = |&a: &usize| groups[j].iter().any(|&b| self.pcie(a, b).is_some_and(|d| d > most));
            if groups[i].iter().any(too_far) {
                self.misfits += usize::from(matches!(basis, Basis::Cell(_)));
            } else {
                let joined = groups.remove(i.max(j));
                groups[i.min(j)].extend(joined);
                groups[i.min(j)].sort_unstable();
            }
        }
        groups
    }

    /// For a pair whose distance is hidden: whether nothing says that they are on different CPUs.
    fn may_share_cpu(&self, a: usize, b: usize) -> bool {
        let differ = |lists: &[Option<String>]| match (lists.get(a), lists.get(b)) {
            (Some(Some(first)), Some(Some(second))) => Some(first != second),
            _ => None,
        };
        !differ(&self.matrix.numa).or_else(|| differ(&self.matrix.cores)).unwrap_or(false)
    }
}
