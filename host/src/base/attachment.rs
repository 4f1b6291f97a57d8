//! An image or a PDF, as a model is given it.

use std::path::Path;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use serde::{Deserialize, Serialize};

use super::error::{Result, bad_input};
use super::files::{self, MIB};
use super::json;

/// What each of the protocols takes.
const MEDIA_TYPES: [&str; 5] = ["image/png", "image/jpeg", "image/gif", "image/webp", PDF];
const PDF: &str = "application/pdf";

/// An image or a PDF.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attachment {
    #[serde(flatten)]
    pub(crate) reference: AttachmentRef,
    /// In base64.
    data: Arc<str>,
}

/// What guests and traces have of an attachment.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct AttachmentRef {
    /// The start of its bytes' BLAKE3 digest.
    pub id: String,
    pub media_type: String,
    pub bytes: u32,
}

impl Attachment {
    /// The size of one.
    pub const MAX_MIB: usize = 10;
    /// How many one request may bring.
    pub const MAX_IN_A_REQUEST: usize = 20;
    /// Their size together.
    pub const MAX_REQUEST_MIB: usize = 20;

    /// The bytes say which type it is, since providers refuse a file that is not of the type that it claims.
    pub fn new(bytes: &[u8]) -> Result<Self> {
        let size = u32::try_from(bytes.len()).ok().filter(|_| bytes.len() <= Self::MAX_MIB * MIB);
        let size = size.ok_or_else(too_large)?;
        let found = infer::get(bytes).map(|it| it.mime_type());
        let media_type = found.filter(|it| MEDIA_TYPES.contains(it)).ok_or_else(|| {
            let found = found.map(|it| format!(", but {it}")).unwrap_or_default();
            bad_input!("it is not a PNG, JPEG, GIF, WebP or PDF file{found}")
        })?;
        let (id, media_type) = (json::digest(bytes)[..32].to_owned(), media_type.to_owned());
        Ok(Self {
            reference: AttachmentRef { id, media_type, bytes: size },
            data: STANDARD.encode(bytes).into(),
        })
    }

    /// From a file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::new(&files::read_bytes(path, Self::MAX_MIB)?)
            .map_err(|cause| bad_input!("{} can't be attached: {cause}", path.display()))
    }

    /// From base64, which may be broken into lines, or from a `data:` URL. No other URL is fetched.
    pub fn from_base64(text: &str) -> Result<Self> {
        let data = text
            .strip_prefix("data:")
            .and_then(|it| it.split_once(";base64,"))
            .map_or(text, |it| it.1);
        let data: Vec<u8> = data.bytes().filter(|it| !it.is_ascii_whitespace()).collect();
        if data.len() / 4 * 3 > Self::MAX_MIB * MIB + 2 {
            return Err(too_large());
        }
        let bytes = STANDARD_PAD_INDIFFERENT.decode(data);
        Self::new(&bytes.map_err(|_| {
            bad_input!("it is neither base64 nor a data: URL in base64. The host fetches no URL")
        })?)
    }

    /// Such as `image/png`.
    pub fn media_type(&self) -> &str {
        &self.reference.media_type
    }

    /// The file. None once a known secret has been scrubbed from it.
    pub fn to_bytes(&self) -> Option<Vec<u8>> {
        STANDARD.decode(&*self.data).ok()
    }

    pub(crate) fn size(&self) -> usize {
        self.reference.bytes as usize
    }

    pub(crate) fn is_an_image(&self) -> bool {
        self.media_type() != PDF
    }

    pub(crate) fn base64(&self) -> &str {
        &self.data
    }

    pub(crate) fn data_url(&self) -> String {
        format!("data:{};base64,{}", self.media_type(), self.data)
    }

    /// False once a known secret has been scrubbed from it.
    pub(crate) fn is_whole(&self) -> bool {
        !self.data.contains('[')
    }

    pub(crate) fn check_request(all: &[Self]) -> Result<()> {
        if all.len() > Self::MAX_IN_A_REQUEST {
            Err(bad_input!("a run can have at most {} attachments", Self::MAX_IN_A_REQUEST))
        } else if all.iter().map(Self::size).sum::<usize>() > Self::MAX_REQUEST_MIB * MIB {
            Err(bad_input!(
                "the attachments are larger than the limit of {} MiB together",
                Self::MAX_REQUEST_MIB
            ))
        } else {
            Ok(())
        }
    }

    pub(crate) fn references(all: &[Self]) -> Vec<AttachmentRef> {
        all.iter().map(|it| it.reference.clone()).collect()
    }
}

impl AttachmentRef {
    /// How a tool's result describes what it has besides text.
    pub(crate) fn not_shown(bytes: usize) -> String {
        format!("{bytes} bytes, not shown")
    }

    /// That result, once this has been kept.
    pub(crate) fn as_attached(&self, result: &str) -> String {
        let described = format!(" {}", Self::not_shown(self.bytes as usize));
        result.replacen(&described, &format!(" {} bytes, attached", self.bytes), 1)
    }
}

fn too_large() -> super::error::Error {
    bad_input!("it is larger than the limit of {} MiB", Attachment::MAX_MIB)
}

impl std::fmt::Debug for Attachment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.reference.fmt(f)
    }
}
