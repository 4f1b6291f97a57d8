//! The child's own network, which has only a loopback. The host listens in it, at each address that is granted.

use std::ffi::OsString;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::sync::Arc;

use http::uri::Authority as Host;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, sockopt,
};
use rustix::thread::move_into_link_name_space;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::proxy::Proxy;
use crate::services::capability::Routes;

const PROXY: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 0, 2, 1)), 3128);
/// Each granted name gets the next address.
const FIRST_NAME: Ipv4Addr = Ipv4Addr::new(127, 1, 0, 1);
/// Each is one of the host's own open files, or two.
const MAX_CONNECTIONS: usize = 64;

pub struct Ways {
    routes: Arc<Routes>,
    /// Each address inside, with where it leads.
    doors: Vec<(SocketAddr, Door)>,
    names: Vec<(String, IpAddr)>,
}

#[derive(Clone)]
enum Door {
    Proxy,
    Origin(Host),
    Tcp(Host),
}

impl Ways {
    pub fn new(routes: Routes, tcp: &[String]) -> Result<Self, String> {
        let origins: Vec<_> = routes.origins().map(crate::base::net::Origin::with_port).collect();
        let mut ways = Self {
            doors: Vec::from_iter((!routes.is_empty()).then_some((PROXY, Door::Proxy))),
            names: vec![("localhost".to_owned(), Ipv4Addr::LOCALHOST.into())],
            routes: Arc::new(routes),
        };
        for (text, is_tcp) in
            origins.iter().map(|it| (it, false)).chain(tcp.iter().map(|it| (it, true)))
        {
            let host =
                text.to_lowercase().parse::<Host>().ok().filter(|_| !text.contains(['@', '*']));
            let Some((port @ 1.., host)) = host.and_then(|it| Some((it.port_u16()?, it))) else {
                return Err(format!(
                    "`{text}` must be a host and a port, such as db.internal:5432"
                ));
            };
            let address = SocketAddr::new(ways.address_of(host.host()), port);
            match ways.doors.iter().find(|it| it.0 == address) {
                Some((_, Door::Origin(_))) if is_tcp => {
                    return Err(format!(
                        "{text} is in both `http` and `tcp`, where nothing is checked. Keep one"
                    ));
                }
                Some(_) => {}
                None => {
                    ways.doors.push((address, if is_tcp { Door::Tcp } else { Door::Origin }(host)));
                }
            }
        }
        Ok(ways)
    }

    fn address_of(&mut self, name: &str) -> IpAddr {
        let known = self.names.iter().find(|it| it.0 == name).map(|it| it.1);
        known.or_else(|| name.trim_matches(['[', ']']).parse().ok()).unwrap_or_else(|| {
            let next = Ipv4Addr::from_bits(
                FIRST_NAME.to_bits() + u32::try_from(self.names.len()).unwrap_or_default(),
            );
            self.names.push((name.to_owned(), next.into()));
            next.into()
        })
    }

    pub fn has_http(&self) -> bool {
        !self.routes.is_empty()
    }

    /// For a new child.
    pub fn proxy(&self) -> io::Result<Option<Arc<Proxy>>> {
        self.has_http().then(|| Proxy::new(self.routes.clone()).map(Arc::new)).transpose()
    }

    /// The child's `/etc/hosts`, which is all that it has for DNS.
    pub fn hosts(&self) -> String {
        self.names
            .iter()
            .map(|(name, address)| format!("{address} {name}\n"))
            .collect::<Vec<_>>()
            .concat()
    }

    /// The variables that name the proxy.
    pub fn settings(&self) -> Vec<(String, OsString)> {
        let direct = self.doors.iter().filter_map(|(_, door)| {
            if let Door::Tcp(host) = door { Some(host.as_str()) } else { None }
        });
        let (proxy, direct) = (format!("http://{PROXY}"), direct.collect::<Vec<_>>().join(","));
        let all =
            [("HTTP_PROXY", &proxy), ("HTTPS_PROXY", &proxy), ("NO_PROXY", &direct)].into_iter();
        let spelt = all.flat_map(|(name, value)| {
            [name.to_owned(), name.to_lowercase()].map(|name| (name, value.into()))
        });
        spelt.filter(|_| self.has_http()).collect()
    }

    /// Listens in the network of this process, until the handles are dropped.
    pub async fn open(
        &self,
        pid: i32,
        proxy: Option<&Arc<Proxy>>,
    ) -> io::Result<Vec<AbortOnDropHandle<()>>> {
        let addresses: Vec<_> = self.doors.iter().map(|it| it.0).collect();
        let listening = tokio::task::spawn_blocking(move || {
            addresses.into_iter().map(|it| listen(pid, it)).collect::<io::Result<Vec<_>>>()
        });
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        let serve = |(listener, (_, door)): (OwnedFd, &(_, Door))| {
            let accepting = accept(
                TcpListener::from_std(listener.into())?,
                door.clone(),
                proxy.cloned(),
                room.clone(),
            );
            Ok(AbortOnDropHandle::new(tokio::spawn(accepting)))
        };
        listening.await??.into_iter().zip(&self.doors).map(serve).collect()
    }
}

async fn accept(
    listener: TcpListener,
    door: Door,
    proxy: Option<Arc<Proxy>>,
    room: Arc<Semaphore>,
) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((mut client, _)) = listener.accept().await else {
            // The host may be out of files for a moment.
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        let (Ok(place), door, proxy) =
            (room.clone().acquire_owned().await, door.clone(), proxy.clone())
        else {
            return;
        };
        connections.spawn(async move {
            let _place = place;
            client.set_nodelay(true)?;
            match (door, proxy) {
                (Door::Tcp(host), _) => {
                    let mut server = TcpStream::connect(host.as_str()).await?;
                    server.set_nodelay(true)?;
                    tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)
                }
                (Door::Origin(host), Some(proxy)) => proxy.serve_as(client, &host).await,
                (Door::Proxy, Some(proxy)) => proxy.serve(client).await,
                (_, None) => Ok(()),
            }
        });
    }
}

fn listen(pid: i32, address: SocketAddr) -> io::Result<OwnedFd> {
    if !address.ip().is_loopback() {
        let routing = socket_inside(pid, AddressFamily::NETLINK, SocketType::RAW)?;
        net::send(routing, &give_to_the_loopback(address.ip()), SendFlags::empty())?;
    }
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let listener = socket_inside(pid, family, SocketType::STREAM)?;
    // The loopback may not be up yet.
    sockopt::set_ip_freebind(&listener, true)?;
    net::bind(&listener, &address)?;
    net::listen(&listener, 128)?;
    Ok(listener)
}

/// Netlink's `RTM_NEWADDR`, as rtnetlink(7) lays it out.
fn give_to_the_loopback(address: IpAddr) -> Vec<u8> {
    const LOOPBACK: u32 = 1;
    const NEW_REQUEST: u16 = 0x401;
    let (family, bits, length, octets): (u8, u8, u16, _) = match address {
        IpAddr::V4(it) => (2, 32, 4, it.octets().to_vec()),
        IpAddr::V6(it) => (10, 128, 16, it.octets().to_vec()),
    };
    let head = [
        &(28 + u32::from(length)).to_ne_bytes()[..],
        &libc::RTM_NEWADDR.to_ne_bytes(),
        &NEW_REQUEST.to_ne_bytes(),
        &[0; 8],
    ];
    let about = [
        &[family, bits, 0, 0][..],
        &LOOPBACK.to_ne_bytes(),
        &(4 + length).to_ne_bytes(),
        &libc::IFA_LOCAL.to_ne_bytes(),
    ];
    [head.concat(), about.concat(), octets].concat()
}

/// A socket stays in the network that it was made in. Only a process with one thread may join another user
/// namespace, so a short-lived fork makes it, and sends it back.
#[allow(unsafe_code)]
fn socket_inside(pid: i32, family: AddressFamily, kind: SocketType) -> io::Result<OwnedFd> {
    const NS_GET_USERNS: libc::Ioctl = 0xb701;
    let (network, (ours, theirs)) =
        (std::fs::File::open(format!("/proc/{pid}/ns/net"))?, UnixDatagram::pair()?);
    let make = move || {
        // SAFETY: this request takes no argument, and returns a new descriptor or -1.
        let owner = unsafe { libc::ioctl(network.as_raw_fd(), NS_GET_USERNS) };
        if owner < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: it is open, and nothing closes it before this fork ends.
        move_into_link_name_space(unsafe { BorrowedFd::borrow_raw(owner) }, None)?;
        move_into_link_name_space(network.as_fd(), None)?;
        let socket = net::socket_with(family, kind, SocketFlags::NONBLOCK, None)?;
        let (mut space, sent) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [socket.as_fd()]);
        let mut message = SendAncillaryBuffer::new(&mut space);
        message.push(SendAncillaryMessage::ScmRights(&sent));
        net::sendmsg(&theirs, &[IoSlice::new(&[0])], &mut message, SendFlags::empty())?;
        // An error ends the fork before it runs any program.
        Err(rustix::io::Errno::CANCELED.into())
    };
    let mut fork = std::process::Command::new("/");
    // SAFETY: it only makes system calls, and neither allocates nor takes a lock.
    let ended = unsafe { fork.pre_exec(make) }.status().err();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut message = RecvAncillaryBuffer::new(&mut space);
    let _ = net::recvmsg(
        ours,
        &mut [IoSliceMut::new(&mut [0])],
        &mut message,
        RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC,
    );
    let socket = message.drain().find_map(|it| {
        if let RecvAncillaryMessage::ScmRights(mut all) = it { all.next() } else { None }
    });
    socket.ok_or_else(|| ended.unwrap_or_else(|| io::ErrorKind::Other.into()))
}
