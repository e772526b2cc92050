//! Commands that are safe to paste into a shell, whatever their values hold.

use crate::Client;
use crate::words::is_hidden;

const USUAL_ADDRESS: &str = "127.0.0.1:7233";

impl Client {
    /// A flag with no name is the operand. There is no command if a value holds NUL, which no argument can.
    pub(super) fn command(&self, program: &str, flags: &[(&str, &str)]) -> Option<String> {
        let mut flags = flags.to_vec();
        flags.push(("namespace", &self.namespace));
        if let Some(address) = self.address.as_deref().filter(|address| *address != USUAL_ADDRESS) {
            flags.push(("address", address));
        }
        // The operand goes last, since it may follow `--`.
        flags.sort_by_key(|(name, _)| name.is_empty());
        let mut line = program.to_owned();
        for (name, value) in flags {
            if value.contains('\0') {
                return None;
            }
            line += &match name {
                "" if value.starts_with('-') => format!(" -- {}", shell_word(value)),
                "" => format!(" {}", shell_word(value)),
                _ => format!(" --{name}={}", shell_word(value)),
            };
        }
        Some(line)
    }
}

/// Quotes a value as one word. Backslashes stay outside quotes, within which shells disagree about them.
fn shell_word(value: &str) -> String {
    if !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/".contains(&byte))
    {
        return value.to_owned();
    }
    let mut word = String::from("'");
    for character in value.chars() {
        match character {
            '\'' | '\\' => word.extend(['\'', '\\', character, '\'']),
            _ if is_hidden(character) => {
                for byte in character.to_string().bytes() {
                    word += &format!("'$'\\{byte:03o}''");
                }
            }
            _ => word.push(character),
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
            assert!(!shell_word(value).contains(is_hidden), "{value:?}");
            let script = format!("printf '[%s]' {}", shell_word(value));
            let printed = std::process::Command::new("bash").args(["-c", &script]).output().unwrap().stdout;
            assert_eq!(String::from_utf8(printed).unwrap(), format!("[{value}]"));
        }
    }
}
