//! A certificate authority for one child. Its key is never stored, and nothing else trusts it.

use std::io;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::TlsAcceptor;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new() -> io::Result<Self> {
        let mut about = CertificateParams::default();
        about.distinguished_name.push(DnType::CommonName, "Bulkhead's sandbox");
        about.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        about.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let issuer = KeyPair::generate().and_then(|key| CertifiedIssuer::self_signed(about, key));
        issuer.map(Self).map_err(io::Error::other)
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// Answers as this host.
    pub fn acceptor(&self, host: &str) -> io::Result<TlsAcceptor> {
        let sign = || {
            let (mut about, key) = (
                CertificateParams::new([host.trim_matches(['[', ']']).to_owned()])?,
                KeyPair::generate()?,
            );
            about.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            // Python asks for it from 3.13.
            about.use_authority_key_identifier_extension = true;
            Ok::<_, rcgen::Error>((
                about.signed_by(&key, &self.0)?,
                PrivatePkcs8KeyDer::from(key.serialize_der()),
            ))
        };
        let (certificate, key) = sign().map_err(io::Error::other)?;
        let config = ServerConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        )
        .with_safe_default_protocol_versions()
        .and_then(|it| {
            it.with_no_client_auth().with_single_cert(vec![certificate.into()], key.into())
        });
        Ok(Arc::new(config.map_err(io::Error::other)?).into())
    }
}
