//! The type that a place in a JSON document stands for.

use prost_reflect::{FieldDescriptor, Kind, MessageDescriptor};

use super::WELL_KNOWN;

/// What belongs at some place in a message.
#[derive(Clone)]
pub struct Shape {
    pub kind: Kind,
    /// A list or a map of them.
    pub is_many: bool,
}

impl Shape {
    pub fn one(kind: Kind) -> Self {
        Self { kind, is_many: false }
    }

    pub fn of(field: &FieldDescriptor) -> Self {
        let kind = match field.kind() {
            Kind::Message(entry) if field.is_map() => entry.map_entry_value_field().kind(),
            kind => kind,
        };
        Self { kind, is_many: field.is_list() || field.is_map() }
    }

    pub fn message(&self) -> Option<&MessageDescriptor> {
        self.kind.as_message().filter(|message| !self.is_many && message.package_name() != WELL_KNOWN)
    }

    pub fn is(&self, name: &str) -> bool {
        self.message().is_some_and(|message| message.full_name() == name)
    }

    pub fn field(&self, name: &str) -> Option<FieldDescriptor> {
        self.message().and_then(|it| it.get_field_by_json_name(name).or_else(|| it.get_field_by_name(name)))
    }
}
