//! Links `wasi:http`, with a bound on the parts of a request that Wasmtime would keep at any length.
//! A guest can hold as many unsent requests as handles.

use wasmtime::component::{ComponentType, Lift, Linker, LinkerInstance, Resource};
use wasmtime_wasi_http::p2::bindings::http::types::{HostOutgoingRequest, Method, OutgoingRequest};
use wasmtime_wasi_http::{WasiHttpCtxView, WasiHttpView};

use super::GuestState;

/// As Wasmtime defines it. With another version, the test of these bounds fails.
const TYPES: &str = "wasi:http/types@0.2.12";
const MAX_PART_BYTES: usize = 32 << 10;

type Setter<T> =
    fn(&mut WasiHttpCtxView<'_>, Resource<OutgoingRequest>, T) -> wasmtime::Result<Result<(), ()>>;

pub fn link(linker: &mut Linker<GuestState>) -> wasmtime::Result<()> {
    wasmtime_wasi_http::p2::add_only_http_to_linker_async(linker)?;
    let mut types = linker.allow_shadowing(true).instance(TYPES)?;
    let method_length =
        |method: &Method| if let Method::Other(name) = method { name.len() } else { 0 };
    let length = |text: &Option<String>| text.as_ref().map_or(0, String::len);
    bound(&mut types, "method", method_length, |http, request, it| http.set_method(request, it))?;
    bound(&mut types, "authority", length, |http, request, it| http.set_authority(request, it))?;
    bound(&mut types, "path-with-query", length, |http, request, it| {
        http.set_path_with_query(request, it)
    })?;
    linker.allow_shadowing(false);
    Ok(())
}

/// A part that is too long is refused as an invalid one is.
fn bound<T: ComponentType + Lift + 'static>(
    types: &mut LinkerInstance<'_, GuestState>,
    part: &str,
    length: fn(&T) -> usize,
    set: Setter<T>,
) -> wasmtime::Result<()> {
    types.func_wrap(
        &format!("[method]outgoing-request.set-{part}"),
        move |mut store, (request, value): (Resource<OutgoingRequest>, T)| {
            let fits = length(&value) <= MAX_PART_BYTES;
            Ok((if fits { set(&mut store.data_mut().http(), request, value)? } else { Err(()) },))
        },
    )
}
