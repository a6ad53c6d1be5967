//! What the ranks tell each other before each collective, and what they conclude from it.
//!
//! Every rank sees all headers, so all reach the same conclusion.

use crate::{Error, ErrorKind, Result, error};

/// The kinds that keep their identity on other ranks. The first stands for any other.
const KINDS: [ErrorKind; 13] = {
    use ErrorKind::*;
    [
        Collective,
        Shape,
        DType,
        Device,
        DeviceLost,
        Index,
        Argument,
        OutOfMemory,
        Kernel,
        Autograd,
        Io,
        Format,
        Dataset,
    ]
};

pub(super) struct Header {
    pub number: u64,
    pub name: String,
    /// All else that must be equal on the ranks. A rank that failed at the call does not know it.
    pub signature: String,
    /// Why this rank cannot take part, or else a few bytes for the others.
    pub status: Result<Vec<u8>>,
}

impl Header {
    pub fn encode(&self) -> Vec<u8> {
        let (code, rest) = match &self.status {
            Ok(note) => (0, note.clone()),
            Err(error) => {
                let kind = KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
                (kind as u8 + 1, error.to_string().into_bytes())
            }
        };
        let text = format!("{}\0{}\0{}\0", self.number, self.name, self.signature);
        [text.as_bytes(), &[code], &rest].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = bytes.splitn(4, |&byte| byte == 0);
        let mut text = || String::from_utf8(fields.next()?.to_vec()).ok();
        let (number, name, signature) = (text()?.parse().ok()?, text()?, text()?);
        let status = match fields.next()?.split_first()? {
            (0, note) => Ok(note.to_vec()),
            (&code, text) => {
                Err(Error::new(*KINDS.get(usize::from(code) - 1)?, String::from_utf8_lossy(text)))
            }
        };
        Some(Self { number, name, signature, status })
    }

    fn pairs_with(&self, other: &Self) -> bool {
        let either_failed = self.status.is_err() || other.status.is_err();
        (self.number, &self.name) == (other.number, &other.name)
            && (either_failed || self.signature == other.signature)
    }

    fn describe(&self) -> String {
        format!("collective {}, `{}`{}", self.number, self.name, self.signature)
    }
}

/// Fails unless all ranks are at the same collective.
pub(super) fn check_paired(headers: &[Header]) -> Result<()> {
    let model = headers.iter().position(|header| header.status.is_ok()).unwrap_or(0);
    match headers.iter().position(|header| !header.pairs_with(&headers[model])) {
        None => Ok(()),
        Some(odd) => Err(error!(
            Collective,
            "the ranks are out of step: rank {model} is at {}, and rank {odd} at {}",
            headers[model].describe(),
            headers[odd].describe()
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sent(number: u64, name: &str, signature: &str, status: Result<Vec<u8>>) -> Header {
        let header = Header { number, name: name.into(), signature: signature.into(), status };
        Header::decode(&header.encode()).unwrap()
    }

    #[test]
    fn a_header_keeps_its_note_or_its_error() {
        assert_eq!(sent(3, "a", "", Ok(vec![0, 7, 0])).status.unwrap(), [0, 7, 0]);
        let error = sent(3, "a", "", Err(error!(Index, "too far"))).status.unwrap_err();
        assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::Index, "too far"));
        for kind in [ErrorKind::Device, ErrorKind::DeviceLost, ErrorKind::Io, ErrorKind::Dataset] {
            assert_eq!(
                sent(3, "a", "", Err(Error::new(kind, ""))).status.unwrap_err().kind(),
                kind
            );
        }
    }

    #[test]
    fn a_failed_rank_pairs_with_any_signature_but_hides_no_mismatch() {
        let good = |number, name, signature| sent(number, name, signature, Ok(Vec::new()));
        let failed = |name| sent(1, name, "", Err(error!(Shape, "bad")));
        assert!(check_paired(&[failed("a"), good(1, "a", "x"), good(1, "a", "x")]).is_ok());
        assert!(check_paired(&[failed("a"), good(1, "a", "x"), good(1, "a", "y")]).is_err());
        assert!(check_paired(&[failed("b"), good(1, "a", "x")]).is_err());
        let error = check_paired(&[good(2, "a", "x"), good(1, "a", "x")]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Collective);
    }
}
