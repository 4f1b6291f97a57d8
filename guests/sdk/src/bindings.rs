//! Generated from the WIT. The two exports are generated apart, so that a guest has only one.
#![allow(clippy::pedantic, clippy::too_many_arguments)]

pub mod imports {
    wit_bindgen::generate!({ path: "../../wit", world: "all-imports", generate_unused_types: true });
}

pub mod agent {
    wit_bindgen::generate!({
        path: "../../wit",
        world: "is-agent",
        with: { "bulkhead:agent/types@0.2.0": crate::bindings::imports::bulkhead::agent::types },
        pub_export_macro: true,
        export_macro_name: "export_raw_agent",
    });
}

pub mod tool {
    wit_bindgen::generate!({
        path: "../../wit",
        world: "is-tool",
        with: { "bulkhead:agent/types@0.2.0": crate::bindings::imports::bulkhead::agent::types },
        pub_export_macro: true,
        export_macro_name: "export_raw_tool",
    });
}
