//! Makes the manifest's JSON Schema from its types, and holds the published file to it.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use super::{Binding, Manifest};

impl JsonSchema for Binding {
    fn schema_name() -> Cow<'static, str> {
        "Binding".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [{ "enum": Self::ALL }, { "type": "string", "pattern": r"^run\.context\." }] })
    }
}

/// TOML has no null, and editors warn of the formats of Rust's numbers.
fn for_toml(schema: &mut Schema) {
    let Some(keys) = schema.as_object_mut() else { return };
    keys.retain(|key, value| {
        key != "format" && !(key == "default" && (value.is_null() || value.is_object()))
    });
    for key in ["type", "anyOf"] {
        if let Some(Value::Array(choices)) = keys.get_mut(key) {
            choices.retain(|it| *it != "null" && *it != json!({ "type": "null" }));
        }
    }
    if let Some(Value::Array(types)) = keys.get("type")
        && let [only] = &types[..]
    {
        keys["type"] = only.clone();
    }
}

fn generated() -> Value {
    let settings = SchemaSettings::draft07().with_transform(RecursiveTransform(for_toml));
    settings.into_generator().into_root_schema_for::<Manifest>().to_value()
}

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

#[test]
fn the_published_schema_is_that_of_the_code() {
    let text = format!("{:#}\n", generated());
    if std::env::var_os("BULKHEAD_WRITE_SCHEMA").is_some() {
        return std::fs::write(repository().join("docs/reference/manifest.schema.json"), text)
            .unwrap();
    }
    assert!(Manifest::JSON_SCHEMA == text, "run this test again with BULKHEAD_WRITE_SCHEMA=1");
}

#[test]
fn the_schema_takes_the_examples_and_refuses_what_the_host_does() {
    let schema = jsonschema::validator_for(&generated()).unwrap();
    let fits = |text: &str| schema.is_valid(&toml::from_str(text).unwrap());
    let mut checked = 0;
    for folder in ["examples", "benchmarks/project", "docs"] {
        for file in walkdir::WalkDir::new(repository().join(folder)).into_iter().flatten() {
            let text = std::fs::read_to_string(file.path()).unwrap_or_default();
            let blocks = text.split("```toml\n").skip(1).filter_map(|it| it.split("```").next());
            let whole = (file.file_name() == Manifest::FILE_NAME).then_some(&*text);
            for manifest in blocks.chain(whole).filter(|it| toml::from_str::<Manifest>(it).is_ok())
            {
                assert!(fits(manifest), "{}:\n{manifest}", file.path().display());
                checked += 1;
            }
        }
    }
    assert!(checked > 30, "{checked}");
    for wrong in [
        "gaol = 'x'",
        "[limits]\nmax_steps = 'many'",
        "[policy]\nwrite = 'perhaps'",
        "[policy.tools]\npay = { onse = '1 day' }",
        "[[tools]]\nrequest = { bearer = 'KEY' }",
        "[[tools]]\nbind = { user = 'run.owner' }",
    ] {
        assert!(!fits(wrong) && toml::from_str::<Manifest>(wrong).is_err(), "{wrong}");
    }
}
