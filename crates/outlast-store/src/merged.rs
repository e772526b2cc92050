//! All that a group does to one machine's state and listing, so that each is written once.

use outlast_core::search::Listing;
use outlast_core::{Address, State, Time};

use crate::{Edit, Fate, INLINE_STATE_BYTES_MAX};

pub struct Merged<'a> {
    pub address: &'a Address,
    pub stored_version: i64,
    pub version: i64,
    was_small: bool,
    pub wake_at: Option<Option<Time>>,
    whole: Option<&'a [u8]>,
    pub patch: Vec<u8>,
    pub listing: Option<&'a Listing>,
    pub is_gone: bool,
}

impl<'a> Merged<'a> {
    /// The machine as `edit` finds it.
    pub fn before(address: &'a Address, &Edit { version, was_small, .. }: &Edit) -> Self {
        let (wake_at, whole, patch, listing, is_gone) = Default::default();
        Self { address, stored_version: version, version, was_small, wake_at, whole, patch, listing, is_gone }
    }

    /// Gives nothing if `edit` does not follow from the earlier ones.
    pub fn take(&mut self, edit: &'a Edit) -> Option<()> {
        (self.version == edit.version && !self.is_gone).then_some(())?;
        self.version += 1;
        self.wake_at = edit.wake_at.or(self.wake_at);
        self.is_gone = matches!(edit.fate, Fate::Goes(_));
        if let Some(change) = &edit.change {
            match &change.state {
                State::Whole(bytes) => (self.whole, self.patch) = (Some(&bytes[..]), Vec::new()),
                State::Patch(bytes) => self.patch.extend(bytes),
            }
            self.listing = change.listing.as_ref().or(self.listing);
        }
        Some(())
    }

    /// A new whole state that is too large for the machine's row.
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

    pub fn changes_listing(&self) -> bool {
        self.listing.is_some() || self.is_gone
    }
}
