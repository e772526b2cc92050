//! What is left of a run or standalone activity that was deleted before its retention was over: its ids.
//!
//! A caller that missed its answer sends the request again, and that must not take effect twice. A
//! tombstone is stored in the deleted entity's execution and is found by the same aliases. When no entity
//! is current, the newest tombstone is, so a start on an unused id still reads the store only once.

use std::time::Duration;

use prost::Message;
use prost::encoding::decode_key;

pub use crate::schema::common::Tombstone;
use crate::{Context, Error, Result, Selector, Time};

const LIFETIME: Duration = Duration::from_hours(24);
/// No entity's state has a field of this number, so it tells a stored tombstone from a stored entity.
const STORED_TAG: u32 = 1 << 20;

impl Tombstone {
    /// For an entity that goes now, and would have been kept until `kept_until`. Retention and the
    /// deletion of a namespace leave no tombstone.
    pub(crate) fn new(cx: &Context, kept_until: Time, aliases: Vec<Selector>) -> Option<Self> {
        if kept_until <= cx.now || !cx.namespace.is_in_service() {
            return None;
        }
        let mut tombstone = Self { id: cx.new_id(), expires_at: cx.now + LIFETIME, ..Self::default() };
        for alias in aliases {
            match alias {
                Selector::Id(id) => tombstone.run_id = id,
                Selector::Start(id) => tombstone.start_ids.push(id),
                Selector::Signal(id) => tombstone.signal_ids.push(id),
                Selector::Update(id) => tombstone.update_ids.push(id),
                Selector::Current | Selector::RowId(_) | Selector::Operation(..) => {}
            }
        }
        Some(tombstone)
    }

    /// For a current entity that is deleted unread. Its own request ids are lost, but those of the execution's past
    /// entities must still be looked up.
    pub fn of_damaged(cx: &Context, run_id: String) -> Option<Self> {
        Self::new(cx, Time::MAX, vec![Selector::Id(run_id)])
    }

    pub fn is_stored_in(mut state: &[u8]) -> bool {
        decode_key(&mut state).is_ok_and(|(tag, _)| tag == STORED_TAG)
    }

    /// Gives nothing if `state` is an entity's.
    pub fn restore(mut state: &[u8]) -> Result<Option<Self>> {
        if !Self::is_stored_in(state) {
            return Ok(None);
        }
        decode_key(&mut state).map_err(Error::damaged)?;
        Self::decode_length_delimited(state).map(Some).map_err(Error::damaged)
    }

    pub fn to_state(&self) -> Vec<u8> {
        let mut state = Vec::new();
        prost::encoding::message::encode(STORED_TAG, self, &mut state);
        state
    }

    pub fn aliases(&self) -> Vec<Selector> {
        let ids = [&self.id, &self.run_id].into_iter().cloned().map(Selector::Id);
        let starts = self.start_ids.iter().cloned().map(Selector::Start);
        let signals = self.signal_ids.iter().cloned().map(Selector::Signal);
        let updates = self.update_ids.iter().cloned().map(Selector::Update);
        ids.chain(starts).chain(signals).chain(updates).collect()
    }

    pub fn answers_to(&self, selector: &Selector) -> bool {
        match selector {
            Selector::Id(id) => *id == self.run_id,
            Selector::Start(id) => self.start_ids.contains(id),
            Selector::Signal(id) => self.signal_ids.contains(id),
            Selector::Update(id) => self.update_ids.contains(id),
            Selector::Current | Selector::RowId(_) | Selector::Operation(..) => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schema::common::StoredTombstone;

    #[test]
    fn the_schema_describes_a_stored_tombstone() {
        let tombstone = Tombstone { run_id: "run".into(), ..Tombstone::default() };
        assert_eq!(tombstone.to_state(), StoredTombstone { tombstone }.encode_to_vec());
    }
}
