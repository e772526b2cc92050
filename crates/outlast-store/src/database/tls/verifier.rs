//! How much of the server's certificate each `sslmode` checks. The rules of the web come first, and
//! `x509.rs` judges the certificates that those rules do not take, if the URL names a file of authorities.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{
    WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
    verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use super::TlsMode;
use super::x509::X509;

#[derive(Debug)]
pub struct Verifier {
    pub mode: TlsMode,
    pub trusted: Vec<CertificateDer<'static>>,
    /// If not, the trusted certificates are the system's, which are held to the web's rules alone.
    pub has_own_authorities: bool,
    pub algorithms: WebPkiSupportedAlgorithms,
}

type Signed = Result<HandshakeSignatureValid, Error>;

impl Verifier {
    fn verify_as_the_web_does(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        name: Option<&ServerName>,
        now: UnixTime,
    ) -> Result<(), Error> {
        // The web trusts an authority whatever its own certificate says, and `psql` does not.
        let is_fit = |root: &&CertificateDer| {
            let own = X509::parse(root).ok().filter(|_| self.has_own_authorities);
            own.is_none_or(|root| root.check_dates(now).is_ok() && root.may_issue(0, true))
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.trusted.iter().filter(is_fit).cloned());
        let certificate = ParsedCertificate::try_from(certificate)?;
        verify_server_cert_signed_by_trust_anchor(&certificate, &roots, chain, now, self.algorithms.all)?;
        name.map_or(Ok(()), |name| verify_server_name(&certificate, name))
    }
}

fn parse_all(certificates: &[CertificateDer]) -> Vec<X509> {
    certificates.iter().filter_map(|certificate| X509::parse(certificate).ok()).collect()
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let name = (self.mode == TlsMode::VerifyAll).then_some(name);
        if self.mode >= TlsMode::VerifyCa
            && let Err(error) = self.verify_as_the_web_does(certificate, chain, name, now)
        {
            let certificate =
                X509::parse(certificate).ok().filter(|_| self.has_own_authorities).ok_or(error)?;
            certificate.check_chain(
                &parse_all(chain),
                &parse_all(&self.trusted),
                now,
                self.algorithms.all,
            )?;
            name.map_or(Ok(()), |name| certificate.check_name(name))?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        text: &[u8],
        by: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Signed {
        if ParsedCertificate::try_from(by).is_ok() {
            return verify_tls12_signature(text, by, signed, &self.algorithms);
        }
        let by = X509::parse(by)?;
        let schemes = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        if schemes
            .flat_map(|(_, algorithms)| *algorithms)
            .any(|algorithm| by.has_signed(*algorithm, text, signed.signature()))
        {
            Ok(HandshakeSignatureValid::assertion())
        } else {
            Err(CertificateError::BadSignature.into())
        }
    }

    fn verify_tls13_signature(
        &self,
        text: &[u8],
        by: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Signed {
        if ParsedCertificate::try_from(by).is_ok() {
            return verify_tls13_signature(text, by, signed, &self.algorithms);
        }
        let key = SubjectPublicKeyInfoDer::from(X509::parse(by)?.public_key()?);
        verify_tls13_signature_with_raw_key(text, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
