//! One call's request, and what is changed in it when a server refuses it.

use serde_json::Value;

use super::Chat;
use super::protocol::{Ask, Protocol};
use crate::base::json;
use crate::base::secret::Scrubber;

/// How many fields of one request may be changed because the server named them.
const MAX_MENDS: u32 = 3;

pub struct Draft<'a> {
    protocol: &'a dyn Protocol,
    scrubber: &'a Scrubber,
    pub ask: Ask<'a>,
    /// Without known secrets.
    pub body: Value,
    mends: u32,
    /// What is left to try: whether with the answer's schema, and whether with the files from tools.
    plainer: Vec<(Option<Value>, bool)>,
}

impl<'a> Draft<'a> {
    /// `output` is the answer's schema, as text.
    pub fn new(
        protocol: &'a dyn Protocol,
        scrubber: &'a Scrubber,
        mut ask: Ask<'a>,
        output: Option<&str>,
    ) -> Result<Self, String> {
        if ask.chat.json_texts().map(json::count_values).sum::<usize>() > json::MAX_VALUES {
            return Err(format!(
                "the chat's schemas and extra fields have more than {} JSON values",
                json::MAX_VALUES
            ));
        }
        let output = output.map(json::parse_untrusted).transpose();
        ask.output = output.map_err(|cause| format!("the answer's schema is not JSON: {cause}"))?;
        let mut plainer = Vec::new();
        if ask.chat.without_tools_files().is_some() {
            plainer.push((None, false));
            plainer.extend(ask.output.clone().map(|output| (Some(output), false)));
        }
        plainer.extend(ask.output.as_ref().map(|_| (None, true)));
        let mut draft = Self { protocol, scrubber, ask, body: Value::Null, mends: 0, plainer };
        draft.write(draft.ask.chat).map(|()| draft)
    }

    fn write(&mut self, chat: &Chat) -> Result<(), String> {
        self.body = self.protocol.request(&Ask { chat, ..self.ask.clone() })?;
        self.scrubber.json(&mut self.body);
        Ok(())
    }

    /// After a refusal of it as a bad request. Returns whether there was anything left to change.
    pub fn revise(&mut self, refusal: &str) -> bool {
        if self.mends < MAX_MENDS && self.protocol.mend(&mut self.body, refusal) {
            self.mends += 1;
            return true;
        }
        // Not every model takes every schema, or any beside tools. The host checks the answer all the same.
        // And a model that reads only text can still use the rest of a tool's result.
        let Some((output, with_files)) = self.plainer.pop() else { return false };
        let without = self.ask.chat.without_tools_files().filter(|_| !with_files);
        // Writing it anew undoes the mends.
        (self.ask.output, self.mends) = (output, 0);
        self.write(without.as_ref().unwrap_or(self.ask.chat)).is_ok()
    }
}
