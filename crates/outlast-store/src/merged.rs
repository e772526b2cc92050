//! All that a group does to one entity's state, history and visibility record, so that each is written once.

use outlast_core::search::VisibilityRecord;
use outlast_core::{EntityId, Events, State, Time};

use crate::{Disposition, Edit};

/// A larger state is kept apart from its entity's row, which every step rewrites.
const INLINE_STATE_BYTES_MAX: usize = 3000;

pub struct Merged<'a> {
    pub entity_id: &'a EntityId,
    /// The version before the group. Zero if the group creates the entity.
    pub stored_version: i64,
    pub version: i64,
    was_small: bool,
    pub wake_at: Option<Option<Time>>,
    /// The group's last whole state, if it has one.
    whole: Option<&'a [u8]>,
    /// The patches since then, joined.
    pub patch: Vec<u8>,
    pub batches: Vec<&'a Events>,
    pub visibility: Option<&'a VisibilityRecord>,
    pub is_gone: bool,
}

impl<'a> Merged<'a> {
    /// The entity as `edit` finds it.
    pub fn before(entity_id: &'a EntityId, &Edit { version, was_small, .. }: &Edit) -> Self {
        Self {
            entity_id,
            stored_version: version,
            version,
            was_small,
            wake_at: None,
            whole: None,
            patch: Vec::new(),
            batches: Vec::new(),
            visibility: None,
            is_gone: false,
        }
    }

    /// Adds an edit. Gives nothing if it does not follow from the earlier ones.
    pub fn take(&mut self, edit: &'a Edit) -> Option<()> {
        if self.version != edit.version || self.is_gone {
            return None;
        }
        self.version += 1;
        self.wake_at = edit.wake_at.or(self.wake_at);
        self.is_gone = matches!(edit.disposition, Disposition::Delete(_));
        if let Some(change) = &edit.change {
            match &change.state {
                State::Whole(bytes) => {
                    self.whole = Some(&bytes[..]);
                    self.patch = Vec::new();
                }
                State::Patch(bytes) => self.patch.extend(bytes),
            }
            self.batches.extend(&change.events);
            self.visibility = change.visibility.as_ref().or(self.visibility);
        }
        Some(())
    }

    /// A new whole state that is too large for the entity's row.
    pub fn large(&self) -> Option<&'a [u8]> {
        self.whole.filter(|bytes| bytes.len() > INLINE_STATE_BYTES_MAX)
    }

    /// What the row is to hold of the state, if that changes.
    pub fn inline(&self) -> Option<&'a [u8]> {
        if self.large().is_some() { Some(&[]) } else { self.whole }
    }

    pub fn clears_patches(&self) -> bool {
        self.stored_version > 0 && !self.was_small && (self.whole.is_some() || self.is_gone)
    }

    pub fn changes_visibility(&self) -> bool {
        self.visibility.is_some() || self.is_gone
    }
}
