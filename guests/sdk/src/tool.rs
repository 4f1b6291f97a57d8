use serde::de::DeserializeOwned;

use crate::{SideEffect, ToolSpec};

/// One tool. The implementing type is its arguments.
pub trait Tool: DeserializeOwned {
    const NAME: &str;
    const DESCRIPTION: &str;
    /// A JSON Schema for the arguments.
    const PARAMETERS: &str;
    const SIDE_EFFECT: SideEffect;

    /// An error goes back to the agent, which may try again.
    fn call(self) -> Result<String, String>;
}

/// Makes one or more [`Tool`]s this component's export.
#[macro_export]
macro_rules! export_tools {
    ($($tool:ty),+ $(,)?) => {
        const _: () = {
            struct Export;

            impl $crate::bindings::tool::exports::bulkhead::agent::tool::Guest for Export {
                fn describe() -> Vec<$crate::ToolSpec> {
                    vec![$($crate::macro_support::spec::<$tool>()),+]
                }

                fn call(name: String, arguments: String) -> Result<String, String> {
                    $(if name == <$tool as $crate::Tool>::NAME {
                        return $crate::macro_support::call::<$tool>(&arguments);
                    })+
                    Err(format!("this component has no tool named {name}"))
                }
            }

            $crate::bindings::tool::export_raw_tool!(Export with_types_in $crate::bindings::tool);
        };
    };
}

pub fn spec<T: Tool>() -> ToolSpec {
    ToolSpec {
        name: T::NAME.to_owned(),
        description: T::DESCRIPTION.to_owned(),
        parameters: T::PARAMETERS.to_owned(),
        side_effect: T::SIDE_EFFECT,
    }
}

pub fn call<T: Tool>(arguments: &str) -> Result<String, String> {
    let tool: T = serde_json::from_str(arguments).map_err(|error| error.to_string())?;
    tool.call()
}
