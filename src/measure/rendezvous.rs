//! How the processes of a job talk: lines of JSON over TCP, through process 0.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::launch::Launch;
use crate::error::{Error, Result};

const RETRY: Duration = Duration::from_millis(20);
const LONGEST_MESSAGE: u64 = 16 << 20;
const GREETING: &str = concat!("ringcast ", env!("CARGO_PKG_VERSION"));

/// This process's connections: to every other if it is process 0, else to process 0.
pub struct Rendezvous {
    process: usize,
    peers: BTreeMap<usize, Peer>,
}

struct Peer(BufReader<TcpStream>);

impl Rendezvous {
    /// Waits for the whole job, for no longer than `timeout`.
    pub fn meet(launch: &Launch, timeout: Duration) -> Result<Self> {
        let Some(address) = &launch.address else { return Ok(Self { process: 0, peers: BTreeMap::new() }) };
        let unreachable = |error: io::Error| {
            Error::new(format!("the job's processes cannot meet at {address}: {error}")).fix(
                "give every process the first one's host and a free port, as in `--rendezvous node01:29700`",
            )
        };
        let resolved = address.to_socket_addrs().map_err(unreachable)?.min_by_key(SocketAddr::is_ipv6);
        let resolved = resolved.ok_or_else(|| unreachable(io::ErrorKind::NotFound.into()))?;
        let peers = if launch.process == 0 {
            gather(&listen(address, resolved).map_err(unreachable)?, launch.processes, timeout)?
        } else {
            BTreeMap::from([(0, call(resolved, launch.process, timeout).map_err(unreachable)?)])
        };
        Ok(Self { process: launch.process, peers })
    }

    /// Gives a value to every process, and returns them all in process order.
    pub fn exchange<T: Serialize + DeserializeOwned>(&mut self, own: T) -> Result<Vec<T>> {
        if let Some(leader) = self.peers.get_mut(&0).filter(|_| self.process > 0) {
            return leader.send(&own).and_then(|()| leader.receive()).map_err(|error| lost(0, &error));
        }
        let mut all = vec![own];
        for (process, peer) in &mut self.peers {
            all.push(peer.receive().map_err(|error| lost(*process, &error))?);
        }
        for (process, peer) in &mut self.peers {
            peer.send(&all).map_err(|error| lost(*process, &error))?;
        }
        Ok(all)
    }
}

fn lost(process: usize, error: &io::Error) -> Error {
    Error::new(format!("process {process} of the job stopped answering: {error}"))
        .fix("its own output says why")
}

/// A host's own name often resolves to loopback, so only an explicit one stays there.
fn listen(address: &str, resolved: SocketAddr) -> io::Result<TcpListener> {
    let is_local = address.starts_with("localhost:")
        || address.parse().is_ok_and(|at: SocketAddr| at.ip().is_loopback());
    let interface = match resolved.ip() {
        own if is_local => own,
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let listener = TcpListener::bind((interface, resolved.port()))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

fn gather(listener: &TcpListener, processes: usize, timeout: Duration) -> Result<BTreeMap<usize, Peer>> {
    let (mut peers, deadline) = (BTreeMap::new(), Instant::now() + timeout);
    while peers.len() + 1 < processes {
        match listener.accept().and_then(|(stream, _)| greet(stream, timeout)) {
            Ok((process, peer)) if (1..processes).contains(&process) => drop(peers.insert(process, peer)),
            _ if Instant::now() < deadline => sleep(RETRY),
            _ => {
                let absent = (1..processes).filter(|process| !peers.contains_key(process));
                let absent: Vec<String> = absent.take(16).map(|process| process.to_string()).collect();
                return Err(Error::new(format!(
                    "of {processes} processes, these never arrived: {}",
                    absent.join(", ")
                ))
                .fix("check that they started and can reach this host, or raise --timeout"));
            }
        }
    }
    Ok(peers)
}

/// Learns which process is calling. Anything else that connects is dropped.
fn greet(stream: TcpStream, timeout: Duration) -> io::Result<(usize, Peer)> {
    let mut peer = Peer::new(stream, timeout.min(Duration::from_secs(2)))?;
    let (greeting, process): (String, usize) = peer.receive()?;
    peer.0.get_ref().set_read_timeout(Some(timeout))?;
    if greeting == GREETING { Ok((process, peer)) } else { Err(io::ErrorKind::InvalidData.into()) }
}

fn call(leader: SocketAddr, process: usize, timeout: Duration) -> io::Result<Peer> {
    let deadline = Instant::now() + timeout;
    let mut peer = loop {
        match TcpStream::connect_timeout(&leader, timeout) {
            // Process 0 waits `timeout` for the others, and knows better who is missing.
            Ok(stream) => break Peer::new(stream, timeout * 2)?,
            Err(_) if Instant::now() < deadline => sleep(RETRY),
            Err(error) => return Err(error),
        }
    };
    peer.send(&(GREETING, process)).map(|()| peer)
}

impl Peer {
    fn new(stream: TcpStream, timeout: Duration) -> io::Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(timeout))?;
        stream.set_write_timeout(Some(timeout))?;
        Ok(Self(BufReader::new(stream)))
    }

    fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.0.get_mut().write_all((serde_json::to_string(message)? + "\n").as_bytes())
    }

    fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = String::new();
        match (&mut self.0).take(LONGEST_MESSAGE).read_line(&mut line) {
            Ok(0) => Err(io::Error::other("it closed the connection")),
            Ok(_) => Ok(serde_json::from_str(&line)?),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(io::ErrorKind::TimedOut.into()),
            Err(error) => Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENT: Duration = Duration::from_secs(30);

    fn listener() -> (TcpListener, SocketAddr) {
        let listener = listen("127.0.0.1:0", (Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let address = listener.local_addr().unwrap();
        (listener, address)
    }

    fn follower(address: SocketAddr, process: usize) -> Rendezvous {
        Rendezvous::meet(&Launch { process, processes: 3, address: Some(address.to_string()) }, PATIENT)
            .unwrap()
    }

    #[test]
    fn all_processes_learn_all_values_and_a_dead_one_is_named() {
        let (listener, address) = listener();
        let others = [2, 1]
            .map(|process| std::thread::spawn(move || follower(address, process).exchange(process * 10)));
        let mut leader = Rendezvous { process: 0, peers: gather(&listener, 3, PATIENT).unwrap() };
        assert_eq!(leader.exchange(0), Ok(vec![0, 10, 20]));
        for other in others {
            assert_eq!(other.join().unwrap(), Ok(vec![0, 10, 20]));
        }
        assert!(leader.exchange(0).unwrap_err().to_string().contains("process 1 of the job stopped"));
    }

    #[test]
    fn a_process_that_never_arrives_is_named() {
        let (listener, address) = listener();
        let _present = follower(address, 1);
        let error = gather(&listener, 3, Duration::from_millis(50)).err().unwrap();
        assert!(error.to_string().contains("never arrived: 2"), "{error}");
    }
}
