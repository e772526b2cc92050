//! A standby's work: to undo what only it has, to copy the namespace if need be, and to follow the feed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use outlast_core::replication::Replication;
use outlast_core::{Key, Result};
use outlast_store::Unsent;
use tokio::time::sleep;

use super::greeting::{Amendment, ENTRIES_AT_ONCE, Entries, GreetPeerResponse, Wish};
use super::sync::Sync;
use super::{BEAT, Post, Replicator, restored};

const FAMILIES_AT_ONCE: usize = 128;
/// Between rounds. The changes that a machine makes meanwhile are fetched as one.
const PAUSE: Duration = Duration::from_millis(100);

impl Replicator {
    /// Returns if the active side has begun another feed.
    pub(super) async fn follow(self: &Arc<Self>, post: &Post) {
        let mut answer = self.insist(post, || self.greet(post.key, None)).await;
        let Replication { feed, is_restored, .. } = answer.theirs();
        if is_restored {
            self.note_error(post, &restored());
            return sleep(BEAT).await;
        }
        self.undo_unsent(post).await;
        if self.replication(post.key).is_ok_and(|own| own.feed != feed) {
            self.note_progress(post, None);
            if !self.copy(post, feed).await {
                return sleep(BEAT).await;
            }
        }
        let mut done = Vec::new();
        while is_from(&answer, post, feed) {
            answer =
                self.insist(post, || self.greet(post.key, Some(Wish::Feed(Entries(done.clone()))))).await;
            let (entries, age) = (std::mem::take(&mut answer.entries), Duration::from_micros(answer.age_us));
            let is_urgent = entries.len() == ENTRIES_AT_ONCE || answer.theirs().handover.is_some();
            let outcome;
            (done, outcome) = self.sync_all(post, entries, false).await;
            match outcome {
                Ok(()) => self.note_progress(post, Some(age)),
                Err(error) => self.note_error(post, &error),
            }
            if !is_urgent || done.is_empty() {
                sleep(PAUSE).await;
            }
        }
        sleep(PAUSE).await;
    }

    /// A side that was taken over by force still has a feed. It names all that may differ from the new side's.
    async fn undo_unsent(self: &Arc<Self>, post: &Post) {
        self.insist(post, || self.shared.quiesce(post.key)).await;
        let round = || async {
            let entries = self.shared.store.unsent(post.key, ENTRIES_AT_ONCE).await?;
            let is_empty = entries.is_empty();
            let (done, outcome) = self.sync_all(post, entries, true).await;
            self.shared.store.forget_unsent(post.key, done).await?;
            outcome.map(|()| is_empty)
        };
        while !self.insist(post, round).await {}
    }

    /// Compares every machine of either side. Returns whether the active side has stayed on `feed`.
    async fn copy(self: &Arc<Self>, post: &Post, feed: u64) -> bool {
        // Until its first copy is done, it has only what the active side once had.
        let is_suspect = self.replication(post.key).is_ok_and(|own| own.feed != 0);
        let mut after = Key(0);
        while let Some((entries, last)) = self.insist(post, || self.shared.scan(post.key, after)).await {
            self.insist(post, || async { self.sync_all(post, entries.clone(), is_suspect).await.1 }).await;
            after = last;
        }
        let mut next = Some(0);
        while let Some(after) = next {
            let page = self.insist(post, || self.greet(post.key, Some(Wish::Scan(after)))).await;
            if !is_from(&page, post, feed) {
                return false;
            }
            self.insist(post, || async { self.sync_all(post, page.entries.clone(), false).await.1 }).await;
            self.note_progress(post, None);
            next = page.scanned_to;
        }
        self.insist(post, || self.amend(post.key, Amendment::Copied(feed))).await;
        tracing::info!(namespace = ?post.name, "the standby has a full copy");
        true
    }

    /// Gives the entries that are done with, and why any other is not.
    async fn sync_all(
        self: &Arc<Self>,
        post: &Post,
        entries: Vec<Unsent>,
        is_suspect: bool,
    ) -> (Vec<Unsent>, Result<()>) {
        let mut families = BTreeMap::<_, Vec<_>>::new();
        for entry in entries {
            families.entry((entry.kind, entry.name.clone())).or_default().push(entry);
        }
        let syncs = stream::iter(families).map(|((kind, name), entries)| async move {
            let ids = entries.iter().map(|entry: &Unsent| entry.id.clone()).collect();
            let sync = Sync { namespace: post.key.0, version: post.version, kind, name, ids, is_suspect };
            self.shared.cluster.ask(self, &sync).await.map(|()| entries)
        });
        let (mut done, mut outcome) = (Vec::new(), Ok(()));
        for result in syncs.buffer_unordered(FAMILIES_AT_ONCE).collect::<Vec<_>>().await {
            outcome = outcome.and(result.map(|entries| done.extend(entries)));
        }
        (done, outcome)
    }
}

fn is_from(answer: &GreetPeerResponse, post: &Post, feed: u64) -> bool {
    let theirs = answer.theirs();
    theirs.leads() && (theirs.version, theirs.feed) == (post.version, feed)
}
