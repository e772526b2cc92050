//! Words and `LIKE` patterns.

use icu_normalizer::properties::CanonicalCombiningClassMapBorrowed;
use icu_normalizer::{ComposingNormalizerBorrowed, DecomposingNormalizerBorrowed};

/// The text in lower case, and without accents.
pub fn fold(text: &str) -> String {
    let decomposed = DecomposingNormalizerBorrowed::new_nfd().normalize(text);
    let letters = decomposed.chars().filter(|letter| !('\u{300}'..='\u{36f}').contains(letter));
    // By way of capitals, ß becomes ss and the two small sigmas become one.
    let capitals = letters.flat_map(char::to_lowercase).flat_map(char::to_uppercase);
    // Korean syllables and voiced kana must be single characters again.
    ComposingNormalizerBorrowed::new_nfc().normalize_iter(capitals.flat_map(char::to_lowercase)).collect()
}

/// The runs of letters and digits, folded. Marks such as Hindi's virama and Thai's tones are part of a word.
pub fn words(text: &str) -> Vec<String> {
    let folded = fold(text);
    let marks = CanonicalCombiningClassMapBorrowed::new();
    let words = folded.split(|letter: char| !letter.is_alphanumeric() && marks.get_u8(letter) == 0);
    words.filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

/// The stretches between the `%` signs, where `None` stands for `_`.
#[derive(Clone, Debug)]
pub struct Pattern(Vec<Vec<Option<char>>>);

impl Pattern {
    /// A backslash makes a wildcard or backslash after it ordinary. Anywhere else it is ordinary itself.
    pub fn new(pattern: &str) -> Self {
        let mut stretches = Vec::new();
        let mut stretch = Vec::new();
        let mut letters = pattern.chars();
        while let Some(letter) = letters.next() {
            match letter {
                '%' => stretches.push(std::mem::take(&mut stretch)),
                '_' => stretch.push(None),
                '\\' if letters.as_str().starts_with(['%', '_', '\\']) => stretch.push(letters.next()),
                _ => stretch.push(Some(letter)),
            }
        }
        stretches.push(stretch);
        Self(stretches)
    }

    /// What every match starts with.
    pub fn prefix(&self) -> String {
        self.0[0].iter().map_while(|letter| *letter).collect()
    }

    pub fn matches(&self, text: &str) -> bool {
        self.consume(text).is_some()
    }

    /// Taking each stretch at its earliest place loses no match, so nothing backtracks.
    fn consume(&self, text: &str) -> Option<()> {
        let mut rest = strip(text, &self.0[0])?;
        if let [_, middle @ .., last] = self.0.as_slice() {
            for stretch in middle.iter().filter(|stretch| !stretch.is_empty()) {
                rest = rest.char_indices().find_map(|(at, _)| strip(&rest[at..], stretch))?;
            }
            let tail = rest.char_indices().rev().take(last.len()).last().map_or(rest.len(), |(at, _)| at);
            rest = strip(&rest[tail..], last)?;
        }
        rest.is_empty().then_some(())
    }
}

/// What follows the stretch, if `text` starts with it.
fn strip<'a>(text: &'a str, stretch: &[Option<char>]) -> Option<&'a str> {
    let mut letters = text.chars();
    let mut fits = |wanted: &Option<char>| {
        letters.next().is_some_and(|found| wanted.is_none_or(|letter| letter == found))
    };
    stretch.iter().all(&mut fits).then_some(letters.as_str())
}
