//! `lspci -vvv`, whole or through grep: access control, and the state of each PCIe link.

use std::ops::RangeInclusive;

use serde_json::{Value, json};

use crate::error::Result;
use crate::import::paste::{Paste, Quote, after, count_after, leading_number, pattern};

const MOST_DEVICES: usize = 8192;

/// The devices of one listing.
#[derive(Clone, Debug, Default)]
pub struct Lspci {
    pub devices: Vec<PciDevice>,
}

/// What a device is, as far as its title says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    Gpu,
    Nic,
    Bridge,
    Other,
    /// Lines that grep left without their title.
    #[default]
    Unknown,
}

/// One device's block.
#[derive(Clone, Debug, Default)]
pub struct PciDevice {
    pub address: Option<String>,
    pub title: String,
    pub role: Role,
    /// The domain and bus it sits on.
    bus: Option<(u32, u32)>,
    /// The buses below a bridge.
    below: Option<RangeInclusive<u32>>,
    /// A port of the CPU, where traffic goes in any case.
    pub is_root_port: bool,
    /// The port of a switch that faces the CPU.
    pub is_upstream_port: bool,
    pub capable: Option<LinkState>,
    pub status: Option<(LinkState, Quote)>,
    pub acs: Option<Acs>,
    /// Its capabilities were hidden, for lack of root.
    pub is_denied: bool,
}

/// A PCIe link's speed in GT/s and its lanes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkState {
    pub speed: f64,
    pub width: u32,
}

/// A port's access control bits.
#[derive(Clone, Debug)]
pub struct Acs {
    pub validates_source: bool,
    pub redirects: bool,
    pub quote: Quote,
}

/// The listing in the text, if there is one.
pub fn read(paste: &Paste<'_>) -> Result<Option<Lspci>> {
    let mut listing = Lspci::default();
    for line in &paste.lines {
        if listing.devices.len() > MOST_DEVICES {
            let cause = format!("this listing has more than the limit of {MOST_DEVICES} devices");
            return Err(paste.error(line.number, cause, "give one node's"));
        }
        let text = line.text.trim();
        if let Some(device) = PciDevice::titled(text) {
            listing.devices.push(device);
        } else {
            listing.take_detail(text, || paste.quote(line.number, text));
        }
    }
    let says_something = |d: &PciDevice| d.status.is_some() || d.acs.is_some() || d.role == Role::Gpu;
    Ok(listing.devices.iter().any(says_something).then_some(listing))
}

impl LinkState {
    fn parse(text: &str) -> Option<Self> {
        let state =
            Self { speed: leading_number(after(text, "Speed")?)?, width: count_after(text, "Width x")? };
        (state.speed > 0.0 && state.speed <= 256.0 && state.width <= 32).then_some(state)
    }
}

impl PciDevice {
    fn titled(text: &str) -> Option<Self> {
        let (address, title) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        if address.len() > 16 || !address.contains(':') || !address.contains('.') {
            return None;
        }
        let parts = pattern!(r"^(?:([0-9a-fA-F]{4,8}):)?([0-9a-fA-F]{2}):[0-1][0-9a-fA-F]\.[0-7]$")
            .captures(address)?;
        let hex =
            |group| parts.get(group).map_or(Some(0), |digits| u32::from_str_radix(digits.as_str(), 16).ok());
        let role = Role::of(&title.to_ascii_lowercase())?;
        Some(Self {
            address: Some(address.to_owned()),
            title: title.to_owned(),
            role,
            bus: hex(1).zip(hex(2)),
            ..Self::default()
        })
    }

    /// Fewer lanes than the device has. A port with nothing in it, or with a smaller card, is not.
    pub fn is_narrow(&self) -> bool {
        self.status.as_ref().is_some_and(|(now, quote)| {
            let marked = after(&quote.text, "Width").is_some_and(|width| width.contains("downgraded"));
            now.width > 0 && (marked || self.capable.is_some_and(|capable| now.width < capable.width))
        })
    }

    /// A lower speed than the device has.
    pub fn is_slow(&self) -> bool {
        self.status.as_ref().is_some_and(|(now, quote)| {
            quote.text.contains("GT/s (downgraded)")
                || self.capable.is_some_and(|capable| now.speed < capable.speed)
        })
    }

    /// Slow as an idle GPU is, which drops to the first or second generation.
    pub fn may_be_idle(&self) -> bool {
        self.role != Role::Nic
            && self.is_slow()
            && self.status.as_ref().is_some_and(|(now, _)| now.speed <= 5.0)
    }

    /// The share of the card's own rate that its link gives under load. Half, if grep dropped `LnkCap`.
    pub fn share_of_capability(&self) -> f64 {
        let Some(((now, _), capable)) = self.status.as_ref().zip(self.capable) else { return 0.5 };
        let speed = if self.may_be_idle() { 1.0 } else { now.speed / capable.speed };
        (speed * f64::from(now.width) / f64::from(capable.width.max(1))).clamp(0.01, 1.0)
    }

    /// A NIC that jobs use, as against a management port.
    pub fn is_rdma_capable(&self) -> bool {
        ["Mellanox", "Infiniband", "Elastic Fabric", "Cassini", "BCM575", "BCM576", "Pensando"]
            .iter()
            .any(|name| self.title.contains(name))
    }

    fn is_above(&self, device: &Self) -> bool {
        let Some(((domain, _), (its_domain, its_bus))) = self.bus.zip(device.bus) else { return false };
        domain == its_domain && self.below.as_ref().is_some_and(|below| below.contains(&its_bus))
    }
}

impl Role {
    /// `None` for text that merely starts with an address.
    fn of(title: &str) -> Option<Self> {
        let Some((class, name)) = title.split_once(": ") else {
            return title.trim().is_empty().then_some(Self::Unknown);
        };
        let among = |text: &str, words: &[&str]| words.iter().any(|word| text.contains(word));
        Some(
            if among(class, &["3d ", "vga ", "display ", "processing acc"]) && among(name, &["nvidia", "amd"])
            {
                Self::Gpu
            } else if among(class, &["infiniband", "ethernet", "network", "fabric"]) {
                Self::Nic
            } else if class.contains("pci bridge") {
                Self::Bridge
            } else {
                Self::Other
            },
        )
    }
}

impl Lspci {
    fn take_detail(&mut self, text: &str, quote: impl Fn() -> Quote) {
        if let Some(bits) = after(text, "ACSCtl:") {
            let redirects = bits.contains("ReqRedir+") || bits.contains("CmpltRedir+");
            self.open(|device| device.acs.is_none()).acs =
                Some(Acs { validates_source: bits.contains("SrcValid+"), redirects, quote: quote() });
        } else if let Some(state) = after(text, "LnkCap:").and_then(LinkState::parse) {
            self.open(|device| device.capable.is_none() && device.status.is_none()).capable = Some(state);
        } else if let Some(state) = after(text, "LnkSta:").and_then(LinkState::parse) {
            self.open(|device| device.status.is_none()).status = Some((state, quote()));
        } else if let Some(name) = text.strip_prefix("Subsystem: NVIDIA").filter(|_| self.devices.is_empty())
        {
            self.devices.push(PciDevice { title: name.to_owned(), role: Role::Gpu, ..PciDevice::default() });
        } else if let Some(device) = self.devices.last_mut() {
            let bus = |key| u32::from_str_radix(after(text, key)?.get(..2)?, 16).ok();
            if let Some((first, last)) = bus("secondary=").zip(bus("subordinate=")) {
                device.below = Some(first..=last);
            }
            device.is_root_port |= text.contains(") Root Port");
            device.is_upstream_port |= text.contains(") Upstream Port");
            device.is_denied |= text.contains("<access denied>");
        }
    }

    /// The device that a line belongs to: the last one, or a new one where grep dropped the title.
    fn open(&mut self, has_room: impl Fn(&PciDevice) -> bool) -> &mut PciDevice {
        if !self.devices.last().is_some_and(has_room) {
            self.devices.push(PciDevice::default());
        }
        let last = self.devices.len() - 1;
        &mut self.devices[last]
    }

    /// Whether a GPU's or NIC's traffic crosses this port. `None` where the listing does not say.
    pub fn carries_traffic(&self, port: &PciDevice) -> Option<bool> {
        let mut ends =
            self.devices.iter().filter(|d| matches!(d.role, Role::Gpu | Role::Nic) && d.bus.is_some());
        match port.role {
            Role::Gpu | Role::Nic | Role::Other => Some(false),
            _ if port.below.is_none() || ends.clone().next().is_none() => None,
            _ => Some(ends.any(|end| port.is_above(end))),
        }
    }

    pub fn facts(&self) -> Value {
        let count =
            |test: &dyn Fn(&PciDevice) -> bool| self.devices.iter().filter(|device| test(device)).count();
        let acs = |test: fn(&Acs) -> bool| count(&|device| device.acs.as_ref().is_some_and(test));
        let marked =
            |mark: fn(&str) -> bool| count(&|d| d.status.as_ref().is_some_and(|(_, line)| mark(&line.text)));
        json!({
            "devices": count(&|device| device.address.is_some()),
            "acs_srcvalid_on": acs(|acs| acs.validates_source),
            "acs_srcvalid_off": acs(|acs| !acs.validates_source),
            "acs_redirect_on": acs(|acs| acs.redirects),
            "speed_downgraded": marked(|line| line.contains("GT/s (downgraded)")),
            "width_downgraded": marked(|line| after(line, "Width").is_some_and(|w| w.contains("downgraded"))),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::Source;

    fn listing(text: &str) -> Lspci {
        read(&Paste::new(&Source::new("lspci.txt", text)).unwrap()).unwrap().unwrap()
    }

    #[test]
    fn only_a_port_above_a_gpu_or_nic_carries_traffic() {
        let port = |address: &str, bus: &str| {
            format!("{address} PCI bridge: Switch\n\tBus: primary=10, secondary={bus}, subordinate={bus}\n")
        };
        let found =
            listing(&(port("10:00.0", "1a") + &port("10:01.0", "1b") + "1a:00.0 3D controller: NVIDIA"));
        let carries: Vec<_> = found.devices[..2].iter().map(|port| found.carries_traffic(port)).collect();
        assert_eq!(carries, [Some(true), Some(false)]);
    }

    #[test]
    fn grep_output_has_one_device_for_each_status() {
        let found = listing(
            "LnkSta: Speed 2.5GT/s (downgraded), Width x16\nLnkSta: Speed 16GT/s, Width x4 (downgraded)",
        );
        let states: Vec<_> =
            found.devices.iter().map(|device| (device.is_slow(), device.is_narrow())).collect();
        assert_eq!(states, [(true, false), (false, true)]);
    }
}
