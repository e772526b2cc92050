//! Makes a setting or a URL fit to be shown.

/// Lets scanners of secrets know an API key.
pub const KEY_PREFIX: &str = "outlast_";
pub const MASK: &str = "***";
const KEY_DIGITS: usize = 64;

/// Hides the login and the query of each URL in a list between commas. Hides all of a key or a key set that
/// was given where the name of its file belongs.
pub fn mask_secrets(text: &str) -> String {
    let is_api_key = text.trim().strip_prefix(KEY_PREFIX).is_some_and(|rest| rest.len() == KEY_DIGITS);
    if is_api_key || text.contains("PRIVATE KEY") || text.trim_start().starts_with('{') {
        return MASK.to_owned();
    }
    // A password may hold a comma, so a URL ends only where the next begins.
    let mut urls = Vec::<String>::new();
    for piece in text.split(',') {
        match urls.last_mut() {
            Some(url) if !begins_with_scheme(piece) => url.extend([",", piece]),
            _ => urls.push(piece.to_owned()),
        }
    }
    Vec::from_iter(urls.iter().map(|url| mask_url(url))).join(",")
}

/// Leaves only the scheme and the host, since many a webhook has its secret in the path.
pub fn mask_callback_url(url: &str) -> String {
    let url = mask_url(url);
    let Some((scheme, rest)) = url.split_once("://") else { return url };
    match rest.split_once('/') {
        Some((host, path)) if !path.is_empty() => format!("{scheme}://{host}/{MASK}"),
        _ => url,
    }
}

fn begins_with_scheme(text: &str) -> bool {
    let scheme = text.trim_start().split_once("://").map(|(scheme, _)| scheme);
    scheme.is_some_and(|scheme| scheme.chars().all(|each| each.is_ascii_alphanumeric()))
}

/// A URL parser would not do: Amazon's secrets hold slashes, at which a parser ends the login.
fn mask_url(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://").filter(|(_, rest)| !rest.starts_with('/')) else {
        return url.to_owned();
    };
    let (address, query) = rest.split_at(rest.find(['?', '#']).unwrap_or(rest.len()));
    if query.contains('@') {
        // Either a password holds a question mark or a query holds an at sign, and nothing tells which.
        return format!("{scheme}://{MASK}");
    }
    let address = address.rsplit_once('@').map_or(address.to_owned(), |(_, host)| format!("{MASK}@{host}"));
    let query = if query.is_empty() { String::new() } else { format!("?{MASK}") };
    format!("{scheme}://{address}{query}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_callback_shows_only_its_scheme_and_host() {
        for (url, shown) in [
            ("temporal://system", "temporal://system"),
            ("https://shop:8443/", "https://shop:8443/"),
            ("https://shop/hooks/hunter2", "https://shop/***"),
            ("https://shop?next=/hunter2", "https://shop?***"),
            ("https://ada:hunter/2@shop/hook?sig=hunter2", "https://***@shop/***"),
        ] {
            assert_eq!(mask_callback_url(url), shown);
        }
    }
}
