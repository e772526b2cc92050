//! All that a group does to one entity's state and visibility record, so that each is written once.

use outlast_core::search::VisibilityRecord;
use outlast_core::{EntityId, State, Time};

use crate::{Disposition, Edit, INLINE_STATE_BYTES_MAX};

pub struct Merged<'a> {
    pub entity_id: &'a EntityId,
    pub stored_version: i64,
    pub version: i64,
    was_small: bool,
    pub wake_at: Option<Option<Time>>,
    whole: Option<&'a [u8]>,
    pub patch: Vec<u8>,
    pub visibility: Option<&'a VisibilityRecord>,
    pub is_gone: bool,
}

impl<'a> Merged<'a> {
    /// The entity as `edit` finds it.
    pub fn before(entity_id: &'a EntityId, &Edit { version, was_small, .. }: &Edit) -> Self {
        let (wake_at, whole, patch, visibility, is_gone) = Default::default();
        Self {
            entity_id,
            stored_version: version,
            version,
            was_small,
            wake_at,
            whole,
            patch,
            visibility,
            is_gone,
        }
    }

    /// Gives nothing if `edit` does not follow from the earlier ones.
    pub fn take(&mut self, edit: &'a Edit) -> Option<()> {
        (self.version == edit.version && !self.is_gone).then_some(())?;
        self.version += 1;
        self.wake_at = edit.wake_at.or(self.wake_at);
        self.is_gone = matches!(edit.disposition, Disposition::Delete(_));
        if let Some(change) = &edit.change {
            match &change.state {
                State::Whole(bytes) => (self.whole, self.patch) = (Some(&bytes[..]), Vec::new()),
                State::Patch(bytes) => self.patch.extend(bytes),
            }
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
        self.large().map_or(self.whole, |_| Some(&[]))
    }

    pub fn clears_patches(&self) -> bool {
        self.stored_version > 0 && !self.was_small && (self.whole.is_some() || self.is_gone)
    }

    pub fn changes_visibility(&self) -> bool {
        self.visibility.is_some() || self.is_gone
    }
}
