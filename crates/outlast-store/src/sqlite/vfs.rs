//! Gathers a commit's writes to SQLite's log into a few system calls.
//!
//! SQLite makes two for each page, which was a tenth of the server's CPU under steady load. It has no
//! setting for this, and no safe way to stand between it and a file.
//!
//! A connection that writes through this needs `synchronous = FULL` and `cache_spill = OFF`. It then writes
//! only in a commit, and syncs before it tells others, so nothing is buffered from one transaction to the next.

#![expect(unsafe_code, reason = "SQLite's file layer is a table of C functions")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Once;

use rusqlite::ffi::{
    SQLITE_IOCAP_POWERSAFE_OVERWRITE, SQLITE_OK, SQLITE_OPEN_WAL, sqlite3_file, sqlite3_io_methods,
    sqlite3_vfs, sqlite3_vfs_find, sqlite3_vfs_register,
};

use super::write_buffer::{Sink, WriteBuffer};

const NAME: &CStr = c"outlast";

/// The usual layer, but for `open`.
#[repr(C)]
struct Layer {
    own: sqlite3_vfs,
    usual: *mut sqlite3_vfs,
}

/// An open log's `pMethods` points here, and so leads its functions to the rest.
#[repr(C)]
struct Log {
    own: sqlite3_io_methods,
    usual: *const sqlite3_io_methods,
    buffer: WriteBuffer,
}

/// The name to open a connection with.
pub fn layer() -> &'static CStr {
    static REGISTERED: Once = Once::new();
    // SAFETY: there is always a default layer, and SQLite may keep ours, which is never freed.
    REGISTERED.call_once(|| unsafe {
        let usual = sqlite3_vfs_find(std::ptr::null());
        let own = sqlite3_vfs { zName: NAME.as_ptr(), xOpen: Some(open), ..*usual };
        sqlite3_vfs_register(Box::into_raw(Box::new(Layer { own, usual })).cast(), 0);
    });
    NAME
}

// SAFETY, of all below: SQLite calls them with the layer above, or with a file that `open` has set up and
// `close` has not seen, and from one thread at a time.

unsafe extern "C" fn open(
    layer: *mut sqlite3_vfs,
    name: *const c_char,
    file: *mut sqlite3_file,
    flags: c_int,
    out_flags: *mut c_int,
) -> c_int {
    unsafe {
        let layer = (*layer.cast::<Layer>()).usual;
        let code = (*layer).xOpen.expect("a layer opens files")(layer, name, file, flags, out_flags);
        if code != SQLITE_OK || flags & SQLITE_OPEN_WAL == 0 {
            return code;
        }
        let usual = (*file).pMethods;
        // On any other device, SQLite pads the log after it has synced.
        if (*usual)
            .xDeviceCharacteristics
            .is_some_and(|ask| ask(file) & SQLITE_IOCAP_POWERSAFE_OVERWRITE != 0)
        {
            let own = sqlite3_io_methods {
                xWrite: Some(write),
                xSync: Some(sync),
                xRead: Some(read),
                xTruncate: Some(truncate),
                xFileSize: Some(size),
                xClose: Some(close),
                ..*usual
            };
            (*file).pMethods =
                Box::into_raw(Box::new(Log { own, usual, buffer: WriteBuffer::default() })).cast();
        }
        code
    }
}

unsafe fn log<'a>(file: *mut sqlite3_file) -> &'a mut Log {
    unsafe { &mut *(*file).pMethods.cast::<Log>().cast_mut() }
}

/// Gives `work` the file's buffer, and the way to write to the file itself.
unsafe fn with_buffer(
    file: *mut sqlite3_file,
    work: impl FnOnce(&mut WriteBuffer, Sink) -> Result<(), c_int>,
) -> c_int {
    let Log { usual, buffer, .. } = unsafe { log(file) };
    let mut sink = |at, bytes: &[u8]| {
        let code = unsafe {
            (**usual).xWrite.expect("a file can be written")(
                file,
                bytes.as_ptr().cast(),
                bytes.len() as c_int,
                at,
            )
        };
        if code == SQLITE_OK { Ok(()) } else { Err(code) }
    };
    work(buffer, &mut sink).err().unwrap_or(SQLITE_OK)
}

unsafe extern "C" fn write(file: *mut sqlite3_file, bytes: *const c_void, length: c_int, at: i64) -> c_int {
    unsafe {
        let bytes = std::slice::from_raw_parts(bytes.cast(), length as usize);
        with_buffer(file, |buffer, sink| buffer.write(at, bytes, sink))
    }
}

macro_rules! after_flush {
    ($($name:ident = $method:ident($($argument:ident: $kind:ty),*);)*) => {$(
        unsafe extern "C" fn $name(file: *mut sqlite3_file, $($argument: $kind),*) -> c_int {
            unsafe {
                match with_buffer(file, WriteBuffer::flush) {
                    SQLITE_OK => (*log(file).usual).$method.expect("a file has every method")(file, $($argument),*),
                    error => error,
                }
            }
        }
    )*};
}

after_flush! {
    sync = xSync(flags: c_int);
    read = xRead(bytes: *mut c_void, length: c_int, at: i64);
    truncate = xTruncate(length: i64);
    size = xFileSize(length: *mut i64);
}

unsafe extern "C" fn close(file: *mut sqlite3_file) -> c_int {
    unsafe {
        let usual = Box::from_raw((*file).pMethods.cast::<Log>().cast_mut()).usual;
        (*file).pMethods = usual;
        (*usual).xClose.expect("a file can be closed")(file)
    }
}
