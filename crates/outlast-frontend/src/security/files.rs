//! Reads the text files that operators write, whichever editor or shell saved them.

use std::borrow::Cow;
use std::path::Path;

use outlast_core::access::mask_secrets;

/// As UTF-8, unless a byte-order mark says UTF-16. What cannot be decoded becomes U+FFFD.
pub(super) fn decode_text(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

pub fn read_text(path: impl AsRef<Path>) -> Result<String, String> {
    let bytes = std::fs::read(&path).map_err(|error| {
        // People put a key where the name of its file belongs.
        format!("cannot read {:?}: {error}", mask_secrets(&path.as_ref().to_string_lossy()))
    })?;
    Ok(decode_text(&bytes).into_owned())
}

/// A PEM parser skips an item whose first line has anything before it: an indent, or the byte-order mark of a
/// file that was appended to another.
pub fn read_pem(path: impl AsRef<Path>) -> Result<String, String> {
    let text = read_text(path)?.replace('\u{feff}', "");
    Ok(text.lines().flat_map(|line| [line.trim(), "\n"]).collect())
}
