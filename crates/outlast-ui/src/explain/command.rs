//! Commands that are safe to paste into a shell, whatever their values hold.

use crate::Client;
use crate::words::is_hidden;

const USUAL_ADDRESS: &str = "127.0.0.1:7233";

impl Client {
    /// A flag with no name is the operand. There is no command if a value holds NUL, which no argument can.
    pub(super) fn command(&self, program: &str, flags: &[(&str, &str)]) -> Option<String> {
        let address = self.address.as_deref().filter(|address| *address != USUAL_ADDRESS);
        let place = [("namespace", &*self.namespace)].into_iter().chain(address.map(|it| ("address", it)));
        let mut flags = Vec::from_iter(flags.iter().copied().chain(place));
        flags.sort_by_key(|(name, _)| name.is_empty());
        flags.into_iter().try_fold(program.to_owned(), |line, (name, value)| match name {
            _ if value.contains('\0') => None,
            "" if value.starts_with('-') => Some(format!("{line} -- {}", word(value))),
            "" => Some(format!("{line} {}", word(value))),
            _ => Some(format!("{line} --{name}={}", word(value))),
        })
    }
}

/// Quotes a value as one word. Backslashes stay outside quotes, within which shells disagree about them.
fn word(value: &str) -> String {
    if !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/".contains(&byte))
    {
        return value.to_owned();
    }
    let mut word = String::from("'");
    for letter in value.chars() {
        match letter {
            '\'' | '\\' => word.extend(['\'', '\\', letter, '\'']),
            _ if is_hidden(letter) => {
                for byte in letter.to_string().bytes() {
                    word += &format!("'$'\\{byte:03o}''");
                }
            }
            _ => word.push(letter),
        }
    }
    word + "'"
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_each_word_back_as_it_was() {
        let values =
            ["", "a-b", "it's \"$HOME\" `id` !! *", "\\", "\\'; echo x", "a\nb\x1b[2J\u{9b}1\u{202e}é", "~"];
        for value in values {
            assert!(!word(value).contains(is_hidden), "{value:?}");
            let script = format!("printf '[%s]' {}", word(value));
            let printed = std::process::Command::new("bash").args(["-c", &script]).output().unwrap().stdout;
            assert_eq!(String::from_utf8(printed).unwrap(), format!("[{value}]"));
        }
    }
}
