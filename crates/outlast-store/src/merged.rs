//! All that some writes do to one entity's state, history and visibility record, so that each is written once.

use outlast_core::search::VisibilityRecord;
use outlast_core::{EntityId, Events, RowId, State, Time};

use crate::error::failed;
use crate::{Disposition, Edit, Record, Result};

/// A larger state is kept apart from its entity's row, which every step rewrites.
const INLINE_STATE_BYTES_MAX: usize = 3000;

pub struct Merged {
    pub entity_id: EntityId,
    pub state: MergedState,
    pub batches: Vec<Events>,
    pub visibility: Option<VisibilityRecord>,
}

#[derive(Clone)]
pub struct MergedState {
    /// The version before the writes. Zero if they create the entity.
    pub stored_version: i64,
    pub version: i64,
    was_small: bool,
    pub wake_at: Option<Option<Time>>,
    /// The last whole state, if there is one.
    whole: Option<Vec<u8>>,
    /// The patches since then, joined.
    pub patch: Vec<u8>,
    /// The version that each of those patches follows, and where it begins.
    patch_starts: Vec<(i64, usize)>,
    pub is_gone: bool,
}

impl Merged {
    /// The entity as `edit` finds it.
    pub fn before(entity_id: &EntityId, &Edit { version, was_small, .. }: &Edit) -> Self {
        let state = MergedState {
            stored_version: version,
            version,
            was_small,
            wake_at: None,
            whole: None,
            patch: Vec::new(),
            patch_starts: Vec::new(),
            is_gone: false,
        };
        Self { entity_id: entity_id.clone(), state, batches: Vec::new(), visibility: None }
    }

    pub fn changes_visibility(&self) -> bool {
        self.visibility.is_some() || self.state.is_gone
    }
}

impl MergedState {
    /// Adds an edit. Gives nothing if it does not follow from the earlier ones.
    pub fn take(&mut self, edit: &Edit) -> Option<()> {
        if self.version != edit.version || self.is_gone {
            return None;
        }
        self.version += i64::from(!edit.is_guard());
        self.wake_at = edit.wake_at.or(self.wake_at);
        self.is_gone = matches!(edit.disposition, Disposition::Delete(_));
        match edit.change.as_ref().map(|change| &change.state) {
            Some(State::Whole(bytes)) => {
                self.whole.get_or_insert_default().clone_from(bytes);
                self.patch.clear();
                self.patch_starts.clear();
            }
            Some(State::Patch(bytes)) => {
                self.patch_starts.push((edit.version, self.patch.len()));
                self.patch.extend(bytes);
            }
            None => {}
        }
        Some(())
    }

    /// The entity after the edits, if the tables have it as `stored`. They may have some of the edits already.
    pub fn lay_over(self, row_id: RowId, stored: Option<Record>) -> Result<Option<Record>> {
        let new = || Record { row_id, version: 0, wake_at: None, state: Vec::new(), patch_bytes: 0 };
        let record = stored.or_else(|| (self.stored_version == 0).then(new));
        let Some(mut record) = record.filter(|_| !self.is_gone) else { return Ok(None) };
        if record.version >= self.version {
            return Ok(Some(record));
        }
        if record.version < self.stored_version {
            return Err(failed("the tables have gone back behind the log"));
        }
        let mut patch = &self.patch[..];
        if let Some(whole) = self.whole {
            (record.state, record.patch_bytes) = (whole, 0);
        } else {
            let first_missing = self.patch_starts.iter().find(|(version, _)| *version >= record.version);
            patch = first_missing.map_or(&[], |(_, start)| &patch[*start..]);
        }
        record.state.extend(patch);
        record.patch_bytes += patch.len();
        record.version = self.version;
        record.wake_at = self.wake_at.unwrap_or(record.wake_at);
        Ok(Some(record))
    }

    /// A new whole state that is too large for the entity's row.
    pub fn large(&self) -> Option<&[u8]> {
        self.whole.as_deref().filter(|bytes| bytes.len() > INLINE_STATE_BYTES_MAX)
    }

    /// What the row is to hold of the state, if that changes.
    pub fn inline(&self) -> Option<&[u8]> {
        if self.large().is_some() { Some(&[]) } else { self.whole.as_deref() }
    }

    pub fn clears_patches(&self) -> bool {
        self.stored_version > 0 && !self.was_small && (self.whole.is_some() || self.is_gone)
    }
}
