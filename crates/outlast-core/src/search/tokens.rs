//! Cuts a query into tokens, and points at places in it.

use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq)]
pub enum Token<'a> {
    /// A keyword, a name, or a value without quotes.
    Word(&'a str),
    /// In backticks.
    Name(String),
    /// In single or double quotes.
    Text(String),
    Sign(&'static str),
    End,
}

/// Longer signs come first, so that `<=` is not read as `<`.
const SIGNS: [&str; 11] = ["<=", ">=", "<>", "!=", "==", "=", "<", ">", "(", ")", ","];

const SYNONYMS: [(&str, &str); 2] = [("&&", "AND"), ("||", "OR")];

pub struct Tokens<'a> {
    text: &'a str,
    /// Each with the byte at which it starts.
    tokens: Vec<(usize, Token<'a>)>,
    next: usize,
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Result<Self> {
        let mut this = Self { text, tokens: Vec::new(), next: 0 };
        let mut rest = text;
        loop {
            rest = rest.trim_start_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}');
            let at = text.len() - rest.len();
            let (token, length) = token(rest).map_err(|cause| this.error_at(at, cause))?;
            this.tokens.push((at, token));
            if rest.is_empty() {
                return Ok(this);
            }
            rest = &rest[length..];
        }
    }

    pub fn peek(&self) -> &Token<'a> {
        &self.tokens[self.next].1
    }

    /// Where the next token starts.
    pub fn place(&self) -> usize {
        self.tokens[self.next].0
    }

    pub fn skip(&mut self) {
        self.next = (self.next + 1).min(self.tokens.len() - 1);
    }

    /// Whether this keyword or sign comes next.
    pub fn sees(&self, wanted: &str) -> bool {
        matches!(self.peek(), Token::Word(text) | Token::Sign(text) if text.eq_ignore_ascii_case(wanted))
    }

    /// Skips these keywords or signs, if they all come next.
    pub fn take(&mut self, wanted: &str) -> bool {
        let before = self.next;
        for part in wanted.split(' ') {
            if !self.sees(part) {
                self.next = before;
                return false;
            }
            self.skip();
        }
        true
    }

    pub fn require(&mut self, wanted: &str) -> Result<()> {
        if self.take(wanted) { Ok(()) } else { Err(self.error(format!("expected {wanted}"))) }
    }

    /// An error about the next token.
    pub fn error(&self, cause: impl AsRef<str>) -> Error {
        self.error_at(self.place(), cause)
    }

    pub fn error_at(&self, at: usize, cause: impl AsRef<str>) -> Error {
        let (before, after) = self.text.split_at(at);
        let place = match after.chars().take(30).collect::<String>() {
            excerpt if excerpt.is_empty() => "its end".to_owned(),
            excerpt => format!("character {} ({excerpt:?})", before.chars().count() + 1),
        };
        // A cause may quote the query, and must fit in a header.
        let cause = cause.as_ref();
        Error::Invalid(format!("invalid query at {place}: {}", &cause[..cause.floor_char_boundary(400)]))
    }
}

/// The first token of `text`, and its length.
fn token(text: &str) -> Result<(Token<'_>, usize), &'static str> {
    if let Some((sign, keyword)) = SYNONYMS.into_iter().find(|(sign, _)| text.starts_with(sign)) {
        return Ok((Token::Sign(keyword), sign.len()));
    }
    if let Some(sign) = SIGNS.into_iter().find(|sign| text.starts_with(sign)) {
        return Ok((Token::Sign(sign), sign.len()));
    }
    let ends_word = |letter: char| !letter.is_alphanumeric() && !"_-+.:".contains(letter);
    match text.chars().next() {
        None => Ok((Token::End, 0)),
        Some('`') => quoted(text, '`').map(|(name, length)| (Token::Name(name), length)),
        Some(quote @ ('\'' | '"')) => quoted(text, quote).map(|(text, length)| (Token::Text(text), length)),
        Some('‘' | '’' | '“' | '”' | '„') => Err("this quote is curly; use ' or \""),
        Some(letter) if ends_word(letter) => Err("this character has no meaning outside quotes"),
        Some(_) => {
            let length = text.find(ends_word).unwrap_or(text.len());
            Ok((Token::Word(&text[..length]), length))
        }
    }
}

/// Quotes are escaped by doubling or, in values, with a backslash.
fn quoted(text: &str, quote: char) -> Result<(String, usize), &'static str> {
    let mut content = String::new();
    let mut letters = text[1..].chars();
    while let Some(letter) = letters.next() {
        if letter == quote && !letters.as_str().starts_with(quote) {
            return Ok((content, text.len() - letters.as_str().len()));
        } else if letter != quote && (letter != '\\' || quote == '`') {
            content.push(letter);
            continue;
        }
        match letters.next() {
            Some('n') => content.push('\n'),
            Some('r') => content.push('\r'),
            Some('t') => content.push('\t'),
            Some('0') => content.push('\0'),
            Some(escaped @ ('\'' | '"' | '`' | '\\')) => content.push(escaped),
            // The backslash is for LIKE to see, or part of a value such as `SALES\kim`.
            Some(other) => content.extend(['\\', other]),
            None => break,
        }
    }
    Err("this quote is never closed")
}
