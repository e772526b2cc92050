//! The checks of `psql` and `mysql`, for certificates that the databases' manuals make and the web has retired:
//! those of X.509 v1, those that sign themselves, and those that have their host only as a common name.
//!
//! A chain with an extension that limits it in any way not checked here is refused.

use std::net::IpAddr;

use rustls::CertificateError;
use rustls::pki_types::{ServerName, SignatureVerificationAlgorithm, UnixTime};
use x509_cert::Certificate;
use x509_cert::der::oid::db::{rfc4519, rfc5280};
use x509_cert::der::oid::{AssociatedOid, ObjectIdentifier};
use x509_cert::der::{Any, Decode, DecodeOwned, Encode};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage, NameConstraints, SubjectAltName};
use x509_cert::spki::AlgorithmIdentifierOwned;

const AUTHORITIES_MAX: u8 = 8;
const CHECKED_EXTENSIONS: [ObjectIdentifier; 4] =
    [BasicConstraints::OID, KeyUsage::OID, ExtendedKeyUsage::OID, SubjectAltName::OID];

type Result<T> = std::result::Result<T, CertificateError>;
type Algorithm<'a> = &'a dyn SignatureVerificationAlgorithm;

pub struct X509 {
    whole: Certificate,
    constraints: Option<BasicConstraints>,
    key_usage: Option<KeyUsage>,
    purposes: Option<ExtendedKeyUsage>,
    names: Vec<GeneralName>,
}

fn extension<T: DecodeOwned + AssociatedOid>(certificate: &Certificate) -> Result<Option<T>> {
    let found = certificate.tbs_certificate.get().map_err(|_| CertificateError::BadEncoding)?;
    Ok(found.map(|(_, extension)| extension))
}

fn is_algorithm(id: &AlgorithmIdentifierOwned, expected: &[u8]) -> bool {
    Any::encode_from(id).is_ok_and(|id| id.value() == expected)
}

impl X509 {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let whole = Certificate::from_der(bytes).map_err(|_| CertificateError::BadEncoding)?;
        Ok(Self {
            constraints: extension(&whole)?,
            key_usage: extension(&whole)?,
            purposes: extension(&whole)?,
            names: extension::<SubjectAltName>(&whole)?.map_or_else(Vec::new, |names| names.0),
            whole,
        })
    }

    pub fn public_key(&self) -> Result<Vec<u8>> {
        self.whole.tbs_certificate.subject_public_key_info.to_der().map_err(|_| CertificateError::BadEncoding)
    }

    pub fn has_signed(&self, algorithm: Algorithm, text: &[u8], signature: &[u8]) -> bool {
        let key = &self.whole.tbs_certificate.subject_public_key_info;
        is_algorithm(&key.algorithm, algorithm.public_key_alg_id().as_ref())
            && algorithm.verify_signature(key.subject_public_key.raw_bytes(), text, signature).is_ok()
    }

    /// `sent` came from the server, along with this certificate.
    pub fn check_chain(
        &self,
        sent: &[Self],
        trusted: &[Self],
        now: UnixTime,
        algorithms: &[Algorithm],
    ) -> Result<()> {
        self.check_use(now)?;
        if self.key_usage.is_some_and(|usage| {
            !(usage.digital_signature() || usage.key_encipherment() || usage.key_agreement())
        }) {
            return Err(CertificateError::InvalidPurpose);
        }
        let facts = &self.whole.tbs_certificate;
        if facts.issuer == facts.subject && trusted.iter().any(|root| root.whole == self.whole) {
            return Ok(());
        }
        let mut subject = self;
        for authorities_below in 0..AUTHORITIES_MAX {
            let is_issuer = |issuer: &Self, is_trusted: bool| {
                issuer.may_issue(authorities_below, is_trusted)
                    && issuer.check_use(now).is_ok()
                    && issuer.has_issued(subject, algorithms)
            };
            if trusted.iter().any(|root| is_issuer(root, true)) {
                return Ok(());
            }
            subject =
                sent.iter().find(|issuer| is_issuer(issuer, false)).ok_or(CertificateError::UnknownIssuer)?;
        }
        Err(CertificateError::UnknownIssuer)
    }

    pub fn check_dates(&self, now: UnixTime) -> Result<()> {
        let validity = &self.whole.tbs_certificate.validity;
        if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
            Err(CertificateError::NotValidYet)
        } else if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
            Err(CertificateError::Expired)
        } else {
            Ok(())
        }
    }

    /// What must hold of each certificate in a chain.
    fn check_use(&self, now: UnixTime) -> Result<()> {
        let is_unchecked = |extension: &Extension| {
            extension.extn_id == NameConstraints::OID
                || extension.critical && !CHECKED_EXTENSIONS.contains(&extension.extn_id)
        };
        if self.whole.tbs_certificate.extensions.iter().flatten().any(is_unchecked) {
            Err(CertificateError::UnhandledCriticalExtension)
        } else if self.purposes.as_ref().is_some_and(|it| !it.0.contains(&rfc5280::ID_KP_SERVER_AUTH)) {
            Err(CertificateError::InvalidPurpose)
        } else {
            self.check_dates(now)
        }
    }

    /// A certificate that does not say whether it is an authority is one only if the user trusts it.
    pub fn may_issue(&self, authorities_below: u8, is_trusted: bool) -> bool {
        let is_authority = |constraints: &BasicConstraints| {
            constraints.ca && constraints.path_len_constraint.is_none_or(|most| authorities_below <= most)
        };
        self.constraints.as_ref().map_or(is_trusted, is_authority)
            && self.key_usage.is_none_or(|usage| usage.key_cert_sign())
    }

    fn has_issued(&self, subject: &Self, algorithms: &[Algorithm]) -> bool {
        let Certificate { tbs_certificate: facts, signature, .. } = &subject.whole;
        let mut named =
            algorithms.iter().filter(|it| is_algorithm(&facts.signature, it.signature_alg_id().as_ref()));
        facts.issuer == self.whole.tbs_certificate.subject
            && facts
                .to_der()
                .is_ok_and(|text| named.any(|it| self.has_signed(*it, &text, signature.raw_bytes())))
    }

    /// The common name counts only if no alternative name is of the host's kind.
    pub fn check_name(&self, host: &ServerName) -> Result<()> {
        let (mut domains, mut addresses) = (Vec::new(), Vec::new());
        for name in &self.names {
            match name {
                GeneralName::DnsName(domain) => domains.push(domain.to_string()),
                GeneralName::IpAddress(bytes) => {
                    addresses.extend(address(bytes.as_bytes()).map(|it| it.to_string()))
                }
                _ => {}
            }
        }
        let is_address = matches!(host, ServerName::IpAddress(_));
        let lacks_its_kind = if is_address { addresses.is_empty() } else { domains.is_empty() };
        let mut presented = [domains, addresses].concat();
        presented.extend(self.common_name().filter(|_| lacks_its_kind));

        let wanted = host.to_str();
        let wildcard =
            wanted.split_once('.').filter(|_| !is_address).map(|(_, parent)| format!("*.{parent}"));
        let is_match = |name: &String| {
            name.eq_ignore_ascii_case(&wanted)
                || wildcard.as_ref().is_some_and(|it| name.eq_ignore_ascii_case(it))
        };
        if presented.iter().any(is_match) {
            return Ok(());
        }
        Err(CertificateError::NotValidForNameContext { expected: host.to_owned(), presented })
    }

    fn common_name(&self) -> Option<String> {
        let mut parts = self.whole.tbs_certificate.subject.0.iter().flat_map(|part| part.0.iter());
        String::from_utf8(parts.find(|part| part.oid == rfc4519::CN)?.value.value().to_vec()).ok()
    }
}

fn address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}
