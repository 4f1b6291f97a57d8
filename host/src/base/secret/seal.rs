//! Keeps the originals of masked text, readable only with the sealing key.

use std::io::ErrorKind;
use std::path::Path;

use chacha20poly1305::aead::{Aead, KeyInit, Payload};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};

use crate::base::error::{Error, Result, bad_input};
use crate::base::files;

const NONCE_BYTES: usize = 24;

const PLACE_OF_THE_PROOF: &str = "proof";

#[derive(Clone)]
pub struct SealingKey {
    cipher: XChaCha20Poly1305,
    tag_key: [u8; 32],
    name_key: [u8; 32],
}

impl SealingKey {
    pub const VARIABLE: &str = "BULKHEAD_SEALING_KEY";
    /// The nonce and the tag.
    pub(super) const OVERHEAD: usize = NONCE_BYTES + 16;
    const FILE_NAME: &str = "sealing.key";

    fn from_bytes(key: &[u8]) -> Self {
        Self {
            cipher: XChaCha20Poly1305::new(
                &blake3::derive_key("bulkhead sealed originals v1", key).into(),
            ),
            tag_key: blake3::derive_key("bulkhead mask tags v1", key),
            name_key: blake3::derive_key("bulkhead names of shared values v1", key),
        }
    }

    /// For masking what is shown but never stored.
    pub fn throwaway() -> Self {
        Self::from_bytes(&rand::random::<[u8; 32]>())
    }

    pub fn parse(text: &str, source: &str) -> Result<Self> {
        match text.trim() {
            key if key.len() >= 32 => Ok(Self::from_bytes(key.as_bytes())),
            _ => Err(bad_input!(
                "{source} must hold 32 random characters or more. Make a key with `openssl rand -hex 32`"
            )),
        }
    }

    pub fn is_in(folder: &Path) -> bool {
        folder.join(Self::FILE_NAME).exists()
    }

    /// The key in the store's folder, made on first use. `was_used` says that this is not the first.
    pub fn in_folder(folder: &Path, was_used: bool) -> Result<Self> {
        let path = folder.join(Self::FILE_NAME);
        if !path.exists() {
            if was_used {
                return Err(bad_input!(
                    "the store has sealed data, and its key is missing. Put it back as {}, or set {}. If it is \
                     lost, write a new one there with `openssl rand -hex 32`: older runs then stay masked",
                    path.display(),
                    Self::VARIABLE
                ));
            }
            let key = blake3::Hash::from(rand::random::<[u8; 32]>()).to_hex();
            let made = files::stage(&path, key.as_bytes())
                .inspect(|file| files::give_to_folders_owner(file.path()))
                .and_then(|file| Ok(file.persist_noclobber(&path)?));
            // Where another process got there first, its key is the one to use.
            if let Some(cause) = made.err().filter(|cause| cause.kind() != ErrorKind::AlreadyExists)
            {
                return Err(Error::host(format_args!("write {}", path.display()), cause));
            }
        }
        Self::parse(&files::read_text(&path, 1)?, &path.display().to_string())
    }

    pub fn replace_in(folder: &Path, key: &str) -> Result<()> {
        let path = folder.join(Self::FILE_NAME);
        let staged = files::stage(&path, key.trim().as_bytes())
            .inspect(|file| files::give_to_folders_owner(file.path()));
        let written = staged.and_then(|file| Ok(file.persist(&path)?));
        written
            .map(drop)
            .map_err(|cause| Error::host(format_args!("write {}", path.display()), cause))
    }

    pub fn copy_file(from: &Path, to: &Path) -> Result<()> {
        Self::replace_in(to, &files::read_text(&from.join(Self::FILE_NAME), 1)?)
    }

    /// A value that only this key opens. It holds the key of the masks' tags, which outlasts a change of keys
    /// so that a masked label still finds the runs from before.
    pub fn proof(&self) -> Vec<u8> {
        self.seal(&self.tag_key, PLACE_OF_THE_PROOF)
    }

    /// This key with the proof's tags, if it opens that.
    pub fn proven_by(&self, proof: &[u8]) -> Option<Self> {
        Some(Self {
            tag_key: self.open(proof, PLACE_OF_THE_PROOF)?.try_into().ok()?,
            ..self.clone()
        })
    }

    pub fn with_tags_of(self, other: &Self) -> Self {
        Self { tag_key: other.tag_key, ..self }
    }

    /// Tells values apart. It is keyed, so that a guess can't be checked against it.
    pub(super) fn tag(&self, value: &str) -> String {
        blake3::keyed_hash(&self.tag_key, value.as_bytes()).to_hex()[..12].to_owned()
    }

    /// For a sealed value that is stored once. Under another key, which could not open it, it has another name.
    pub(super) fn name(&self, masked: &str) -> String {
        blake3::keyed_hash(&self.name_key, masked.as_bytes()).to_hex().to_string()
    }

    /// `place` ties the result to one row, so that it can't be moved to another.
    pub fn seal(&self, original: &[u8], place: &str) -> Vec<u8> {
        let nonce: [u8; NONCE_BYTES] = rand::random();
        let sealed =
            self.cipher.encrypt(&nonce.into(), Payload { msg: original, aad: place.as_bytes() });
        [&nonce[..], &sealed.expect("a payload is far below the cipher's limit of 256 GiB")]
            .concat()
    }

    pub fn open(&self, sealed: &[u8], place: &str) -> Option<Vec<u8>> {
        let (nonce, msg) = sealed.split_first_chunk::<NONCE_BYTES>()?;
        self.cipher.decrypt(&XNonce::from(*nonce), Payload { msg, aad: place.as_bytes() }).ok()
    }
}
