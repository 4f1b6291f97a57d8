//! The components that a manifest names: files, and artifacts in OCI registries.

use oci_client::errors::OciDistributionError;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use docker_credential::{CredentialRetrievalError, DockerCredential};
use futures_util::StreamExt;
use oci_client::Reference;
use oci_client::client::{Client, ClientConfig, ClientProtocol};
use oci_client::secrets::RegistryAuth;
use sha2::{Digest, Sha256};

use super::lock::Lock;
use super::sandbox::{Cache, MAX_COMPONENT_MIB, Wasm};
use crate::base::error::{Result, bad_input};
use crate::base::manifest::Manifest;
use crate::base::{files, json};
use crate::storage::journal::{Observer, Progress};

const SCHEME: &str = "oci://";
/// The second is that of the layout before the standard one.
const LAYER_TYPES: [&str; 2] = ["application/wasm", "application/vnd.wasm.content.layer.v1+wasm"];
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub struct Components<'a> {
    pub manifest: &'a Manifest,
    pub lock: Option<&'a Lock>,
    pub cache: &'a Cache,
    pub observer: &'a Observer,
}

pub fn sha256(bytes: &[u8]) -> String {
    format!("sha256:{:x}", Sha256::digest(bytes))
}

pub fn is_in_a_registry(name: &Path) -> bool {
    name.to_string_lossy().starts_with(SCHEME)
}

impl Components<'_> {
    /// `name` is as the manifest has it. One that differs from the lock is refused.
    pub async fn read(&self, name: &Path) -> Result<Wasm> {
        self.get(name, false).await
    }

    /// As [`read`](Self::read), but a tag that the lock does not settle is looked up again.
    pub async fn read_afresh(&self, name: &Path) -> Result<Wasm> {
        self.get(name, true).await
    }

    /// Set if there is a lock, and it does not have this one.
    pub fn missing_from(&self, name: &Path) -> Option<&Lock> {
        self.lock.filter(|it| !it.components.contains_key(&*name.to_string_lossy()))
    }

    async fn get(&self, path: &Path, is_afresh: bool) -> Result<Wasm> {
        let name = path.to_string_lossy();
        let locked = self.lock.and_then(|it| Some((it.components.get(&*name)?, it.file.display())));
        let wasm = match name.strip_prefix(SCHEME) {
            Some(reference) => {
                let digest = locked.as_ref().map(|it| it.0.clone());
                let bytes = Box::pin(self.cached_or_pulled(reference, digest, is_afresh)).await;
                let bytes = bytes.map_err(|cause| bad_input!("can't pull {name}: {cause}"))?;
                Wasm::new(reference.rsplit('/').next().unwrap_or(reference), bytes)
            }
            None => Wasm::read(&self.manifest.resolve(path)).await?,
        };
        match locked.map(|locked| (locked, sha256(&wasm.bytes))) {
            Some(((locked, file), now)) if *locked != now => Err(bad_input!(
                "{name} differs from {file}: it was {locked}, and is {now}. To accept that, run `bulkhead lock`"
            )),
            _ => Ok(wasm),
        }
    }

    async fn cached_or_pulled(
        &self,
        reference: &str,
        locked: Option<String>,
        is_afresh: bool,
    ) -> Result<Vec<u8>, String> {
        let folder = self.cache.folder_for("oci");
        // Whatever a name has in it, its file is in the folder.
        let file = |name: &str| Some(folder.as_ref()?.join(json::digest(name.as_bytes())));
        let read = |name: &str| files::read_bytes(&file(name)?, MAX_COMPONENT_MIB).ok();
        let last_pulled = || String::from_utf8(read(reference).filter(|_| !is_afresh)?).ok();
        if let Some(digest) = locked.or_else(last_pulled)
            && let Some(bytes) = read(&digest)
        {
            if sha256(&bytes) == digest {
                return Ok(bytes);
            }
            let warning =
                format!("the cached copy of {reference} has been altered, so it is pulled again");
            (self.observer)(Progress::Warning(&warning));
        }
        (self.observer)(Progress::Waiting(&format!("pulling {reference}")));
        let bytes = pull(reference).await?;
        let digest = sha256(&bytes);
        for (name, contents) in [(&*digest, &*bytes), (reference, digest.as_bytes())] {
            // A cache that can't be written only costs time.
            drop(file(name).map(|it| files::replace(&it, contents, files::Readers::Usual)));
        }
        Ok(bytes)
    }
}

async fn pull(reference: &str) -> Result<Vec<u8>, String> {
    let image: Reference = reference.parse().map_err(
        |_| "it must look like oci://registry.example.com/tools/name:1.2, in lower case",
    )?;
    let registry = image.resolve_registry().to_owned();
    let host = registry.rsplit_once(':').map_or(&*registry, |(host, _)| host);
    let is_local = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|it| it.is_loopback());
    let client = Client::try_from(ClientConfig {
        protocol: ClientProtocol::HttpsExcept(Vec::from_iter(is_local.then(|| registry.clone()))),
        connect_timeout: Some(LONGEST_SILENCE),
        read_timeout: Some(LONGEST_SILENCE),
        user_agent: concat!("bulkhead/", env!("CARGO_PKG_VERSION")),
        ..ClientConfig::default()
    });
    let logging_in = tokio::task::spawn_blocking(move || stored_login(&registry));
    let (client, login) = (client.map_err(in_words)?, logging_in.await.map_err(in_words)??);
    // The client holds a manifest to the digest in the reference.
    let (manifest, _) = client.pull_image_manifest(&image, &login).await.map_err(|cause| {
        let advice = match (&cause, &login) {
            (OciDistributionError::UnauthorizedError { .. }, RegistryAuth::Anonymous) => {
                ". Docker has no login for this registry. Run `docker login`"
            }
            (OciDistributionError::UnauthorizedError { .. }, _) => {
                ". The registry did not take Docker's login. Run `docker login` again"
            }
            _ => "",
        };
        in_words(cause) + advice
    })?;
    let layer = match &manifest.layers[..] {
        [layer] if LAYER_TYPES.contains(&layer.media_type.as_str()) => layer,
        _ => {
            return Err(
                "it is not a Wasm artifact, which has one layer of the type application/wasm"
                    .to_owned(),
            );
        }
    };
    // By its digest alone, so that no `urls` in the manifest lead elsewhere.
    let mut pieces =
        client.pull_blob_stream(&image, layer.digest.as_str()).await.map_err(in_words)?;
    let mut bytes = Vec::new();
    while let Some(piece) = pieces.next().await {
        bytes.extend_from_slice(&piece.map_err(in_words)?);
        if bytes.len() > MAX_COMPONENT_MIB << 20 {
            return Err(format!("it is larger than the limit of {MAX_COMPONENT_MIB} MiB"));
        }
    }
    match sha256(&bytes) {
        found if found == layer.digest => Ok(bytes),
        found => Err(format!("its digest should be {}, and is {found}", layer.digest)),
    }
}

fn in_words(error: impl std::error::Error) -> String {
    let root = std::iter::successors(error.source(), |it| (*it).source()).last();
    root.map_or_else(|| error.to_string(), ToString::to_string)
}

fn stored_login(registry: &str) -> Result<RegistryAuth, String> {
    use CredentialRetrievalError as E;
    let server =
        if registry == "index.docker.io" { "https://index.docker.io/v1/" } else { registry };
    match docker_credential::get_credential(server) {
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            Ok(RegistryAuth::Basic(user, password))
        }
        Ok(DockerCredential::IdentityToken(_)) => Err(format!(
            "Docker has an identity token for {registry}. Log in with a name and a password or access token"
        )),
        Err(E::CredentialDecodingError) => {
            Err(format!("Docker's login for {registry} can't be read. Log in again"))
        }
        // A helper also fails for a registry that it knows nothing of.
        Err(_) => Ok(RegistryAuth::Anonymous),
    }
}
