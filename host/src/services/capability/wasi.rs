//! The WASI that toolchains import whether or not a guest uses it. It is linked, and leads nowhere.

use rand::rngs::ChaCha20Rng;
use rand::{RngExt, SeedableRng};
use wasmtime::component::{HasSelf, Linker};
use wasmtime_wasi::WasiCtxBuilder;
use wasmtime_wasi::p2::bindings::clocks::monotonic_clock;

use super::GuestState;
use super::clock::Clock;
use super::output::Output;

const INERT_PACKAGES: &[&str] =
    &["wasi:cli", "wasi:clocks", "wasi:filesystem", "wasi:io", "wasi:random", "wasi:sockets"];
/// The host makes these bytes without a chance to stop, so one call must be short.
const MAX_RANDOM_BYTES: u64 = 1 << 20;

pub fn is_inert(interface: &str) -> bool {
    interface.split_once('/').is_some_and(|(package, _)| INERT_PACKAGES.contains(&package))
}

pub fn link_inert(linker: &mut Linker<GuestState>) -> wasmtime::Result<()> {
    wasmtime_wasi::p2::add_to_linker_async(linker)?;
    linker.allow_shadowing(true);
    monotonic_clock::add_to_linker::<_, HasSelf<_>>(linker, |state| state)?;
    linker.allow_shadowing(false);
    Ok(())
}

/// No variables, arguments, input, folders or sockets.
pub fn inert(output: &Output) -> WasiCtxBuilder {
    let mut wasi = WasiCtxBuilder::new();
    wasi.stdout(output.stdout())
        .stderr(output.stderr())
        .allow_tcp(false)
        .allow_udp(false)
        .allow_ip_name_lookup(false)
        .max_random_size(MAX_RANDOM_BYTES);
    wasi
}

/// All three sources of randomness follow from the seed. `ChaCha20` gives the same stream in every release.
pub fn make_repeatable(wasi: &mut WasiCtxBuilder, clock: &Clock, seed: [u8; 32]) {
    let mut root = ChaCha20Rng::from_seed(seed);
    wasi.secure_random(ChaCha20Rng::from_rng(&mut root))
        .insecure_random(ChaCha20Rng::from_rng(&mut root))
        .insecure_random_seed(root.random())
        .wall_clock(clock.clone())
        .monotonic_clock(clock.clone());
}
