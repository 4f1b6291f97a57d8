//! Stands for `fence` where there is no Linux. No value of its types can be made.

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::sync::Arc;

use crate::base::error::{Result, bad_input};
use crate::base::manifest::ToolSection;
use crate::services::capability::{Caller, Traffic};
use crate::services::tool::Loader;

pub enum Fence {}
pub enum Proxy {}
pub struct Starting<'a>(&'a Fence);
pub struct Opening {
    pub traffic: Option<Traffic>,
}
pub struct Fenced {
    pub proxy: Option<Arc<Proxy>>,
}

pub fn limits(_: &ToolSection) -> (u64, Option<u64>) {
    (0, None)
}

fn cannot<T>() -> Result<T> {
    Err(bad_input!(
        "the sandbox needs Linux, so the server was not started. To run it with none, set sandbox = false"
    ))
}

impl Fence {
    pub async fn new(
        _: &Loader<'_>,
        _: &ToolSection,
        _: (&[String], &Path),
        _: Option<OsString>,
    ) -> Result<Self> {
        cannot()
    }

    pub async fn fetch(_: &Loader<'_>, _: &ToolSection, _: &[String], _: &Path) -> Result<bool> {
        cannot()
    }

    pub fn has_a_proxy(&self) -> bool {
        match *self {}
    }

    pub fn command(
        &self,
        _: &[(String, OsString)],
    ) -> io::Result<(tokio::process::Command, Starting<'_>)> {
        match *self {}
    }
}

impl Starting<'_> {
    pub async fn finish(&mut self) -> io::Result<Option<Fenced>> {
        match *self.0 {}
    }
}

impl Proxy {
    pub fn open(&self, _: Caller, _: bool) -> Opening {
        match *self {}
    }
}
