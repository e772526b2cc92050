//! Words and `LIKE` patterns.

use icu_normalizer::DecomposingNormalizerBorrowed;

/// In lower case, and without accents.
pub fn fold(text: &str) -> String {
    let decomposed = DecomposingNormalizerBorrowed::new_nfd().normalize(text);
    let letters = decomposed.chars().filter(|letter| !('\u{300}'..='\u{36f}').contains(letter));
    // Greek writes its small sigma in two ways.
    letters.flat_map(char::to_lowercase).map(|letter| if letter == 'ς' { 'σ' } else { letter }).collect()
}

/// The runs of letters and digits, folded.
pub fn words(text: &str) -> Vec<String> {
    let folded = fold(text);
    let words = folded.split(|letter: char| !letter.is_alphanumeric());
    words.filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

/// The stretches between the `%` signs, where `None` stands for `_`.
#[derive(Clone, Debug)]
pub struct Pattern(Vec<Vec<Option<char>>>);

impl Pattern {
    /// A backslash makes the character after it an ordinary one.
    pub fn new(pattern: &str) -> Self {
        let (mut stretches, mut stretch, mut letters) = (Vec::new(), Vec::new(), pattern.chars());
        while let Some(letter) = letters.next() {
            match letter {
                '%' => stretches.push(std::mem::take(&mut stretch)),
                '_' => stretch.push(None),
                '\\' => stretch.push(letters.next().or(Some('\\'))),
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

fn strip<'a>(text: &'a str, stretch: &[Option<char>]) -> Option<&'a str> {
    let mut letters = text.chars();
    let mut fits =
        |wanted: &Option<char>| letters.next().is_some_and(|found| wanted.is_none_or(|it| it == found));
    stretch.iter().all(&mut fits).then_some(letters.as_str())
}
