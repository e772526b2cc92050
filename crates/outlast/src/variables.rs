//! The `OUTLAST_*` variables that are no settings, and no mistakes either.

/// Whether a flag of `command` or of its subcommands reads the variable, or Kubernetes has set it.
pub fn is_for_others(command: &clap::Command, name: &str, value: &str) -> bool {
    is_read_by(command, name) || is_service_link(name, value)
}

fn is_read_by(command: &clap::Command, name: &str) -> bool {
    command.get_arguments().any(|flag| flag.get_env().is_some_and(|variable| variable == name))
        || command.get_subcommands().any(|subcommand| is_read_by(subcommand, name))
}

/// Kubernetes describes each Service to every pod, in variables that begin with the Service's name. So a
/// Service named `outlast` or `outlast-db` gives `OUTLAST_SERVICE_HOST` or `OUTLAST_DB_PORT_5432_TCP_ADDR`.
fn is_service_link(name: &str, value: &str) -> bool {
    let words = Vec::from_iter(name.split('_'));
    let is_protocol = |word: &str| ["tcp", "udp", "sctp"].iter().any(|it| it.eq_ignore_ascii_case(word));
    let names_port = |three_words: &[&str]| match three_words {
        ["PORT", number, protocol] => number.parse::<u16>().is_ok() && is_protocol(protocol),
        _ => false,
    };
    name.ends_with("_SERVICE_HOST")
        || words.windows(2).any(|pair| pair == ["SERVICE", "PORT"])
        || words.windows(3).any(names_port)
        || (name.ends_with("_PORT") && value.split_once("://").is_some_and(|(scheme, _)| is_protocol(scheme)))
}
