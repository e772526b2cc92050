//! What is particular to a store in a file.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use outlast_store::{Location, OpenError, Store};
use rusqlite::Connection;
use tempfile::TempDir;

use crate::contract::{commit, state, whole};

pub async fn open(path: &Path) -> Result<Arc<Store>, OpenError> {
    Location::File(path.into()).open().await
}

async fn snapshot(path: &Path) -> Result<Arc<Store>, OpenError> {
    Location::File(path.into()).snapshot().await
}

fn new_path() -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("a store?#%.db");
    (folder, path)
}

/// Gives the reason, having seen that nothing in the folder has changed.
async fn refusal(path: &Path) -> OpenError {
    let contents = || -> BTreeMap<_, _> {
        let files = fs::read_dir(path.parent().unwrap()).unwrap().map(|file| file.unwrap().path());
        files.map(|file| (file.clone(), fs::read(file).unwrap())).collect()
    };
    let before = contents();
    assert!(snapshot(path).await.is_err());
    let error = open(path).await.err().expect("the file was opened");
    assert!(contents() == before, "the folder changed");
    error
}

#[tokio::test]
async fn a_second_server_is_refused_and_a_reader_is_not() {
    let (_folder, path) = new_path();
    let store = open(&path).await.unwrap();
    commit(&store, "a", [whole(1, 0, "first")]).await.unwrap();
    assert!(matches!(open(&path).await, Err(OpenError::InUse)));

    let snapshot = snapshot(&path).await.unwrap();
    commit(&store, "a", [whole(1, 1, "second")]).await.unwrap();
    assert_eq!(state(&snapshot, "a").await.unwrap(), "first");
    commit(&snapshot, "b", [whole(2, 0, "")]).await.unwrap_err();

    drop((snapshot, store));
    assert_eq!(state(&open(&path).await.unwrap(), "a").await.unwrap(), "second");
}

#[tokio::test]
async fn a_file_that_is_not_ours_is_left_as_it_is() {
    let (_folder, path) = new_path();
    fs::write(&path, "my notes").unwrap();
    assert!(matches!(refusal(&path).await, OpenError::Foreign));

    // With a log that SQLite would fold into the file.
    let (_folder, path) = new_path();
    let other = Connection::open(&path).unwrap();
    other.execute_batch("PRAGMA journal_mode = WAL; CREATE TABLE notes (text)").unwrap();
    assert!(matches!(refusal(&path).await, OpenError::Foreign));
}

#[tokio::test]
async fn a_newer_format_is_left_as_it_is() {
    let (_folder, path) = new_path();
    drop(open(&path).await.unwrap());
    Connection::open(&path).unwrap().execute_batch("PRAGMA user_version = 99").unwrap();
    assert!(matches!(refusal(&path).await, OpenError::Newer(99)));
}

#[cfg(unix)]
#[tokio::test]
async fn only_its_owner_can_read_it() {
    use std::os::unix::fs::PermissionsExt;
    let (folder, path) = new_path();
    fs::write(&path, "").unwrap();
    let store = open(&path).await.unwrap();
    commit(&store, "a", [whole(1, 0, "secret")]).await.unwrap();
    let files = fs::read_dir(&folder).unwrap();
    let modes: Vec<_> =
        files.map(|file| file.unwrap().metadata().unwrap().permissions().mode() & 0o777).collect();
    // The store, its log, the log's index and the lock.
    assert_eq!(modes, [0o600; 4]);
}

#[cfg(unix)]
#[tokio::test]
async fn a_link_leads_to_the_same_lock() {
    let (folder, path) = new_path();
    let (_store, link) = (open(&path).await.unwrap(), folder.path().join("link.db"));
    std::os::unix::fs::symlink(&path, &link).unwrap();
    assert!(matches!(open(&link).await, Err(OpenError::InUse)));
}

/// Opens the store and closes it.
async fn is_restored(path: &Path) -> bool {
    open(path).await.unwrap().is_restored()
}

#[tokio::test]
async fn a_file_that_is_put_back_is_noticed_until_that_is_accepted() {
    let (folder, path) = new_path();
    let backup = folder.path().join("backup.db");
    assert!(!is_restored(&path).await);
    fs::copy(&path, &backup).unwrap();
    assert!(!is_restored(&path).await);
    fs::copy(&backup, &path).unwrap();
    for _ in 0..3 {
        assert!(is_restored(&path).await);
    }
    open(&path).await.unwrap().accept_restore().await.unwrap();
    assert!(!is_restored(&path).await);
}

#[tokio::test]
async fn a_file_that_is_moved_or_snapshotted_is_not_taken_for_one_put_back() {
    let (folder, path) = new_path();
    let (elsewhere, other) = (folder.path().join("elsewhere.db"), folder.path().join("other.db"));
    assert!(!is_restored(&path).await);
    for _ in 0..9 {
        assert!(!is_restored(&other).await);
    }
    // Each move leaves the lock file behind. The last is to that of a store that had got further.
    for (from, to) in [(&path, &elsewhere), (&elsewhere, &path), (&path, &other)] {
        fs::rename(from, to).unwrap();
        assert!(!is_restored(to).await);
    }

    // All the files of an open store, as a crash or a snapshot of the volume leaves them.
    let (_open, snapshot) = (open(&other).await.unwrap(), TempDir::new().unwrap());
    for name in ["other.db", "other.db-wal", "other.db-lock"] {
        fs::copy(folder.path().join(name), snapshot.path().join(name)).unwrap();
    }
    assert!(!is_restored(&snapshot.path().join("other.db")).await);
}
