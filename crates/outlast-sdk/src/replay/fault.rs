//! What fails a workflow task, as opposed to the workflow.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;

use super::Site;
use super::executor::FOREIGN_ADVICE;
use crate::Result;
use crate::api::WorkflowTaskFailedCause as Cause;

thread_local! {
    static PANIC_SITE: Cell<Option<String>> = const { Cell::new(None) };
}

/// Why a workflow task cannot go on. The workflow is unharmed, and waits for working code.
#[derive(Debug)]
pub struct Fault {
    pub cause: Cause,
    pub message: String,
}

impl Fault {
    pub fn new(message: impl ToString) -> Self {
        Self { cause: Cause::WorkflowWorkerUnhandledFailure, message: message.to_string() }
    }

    pub fn non_deterministic(message: String) -> Self {
        Self { cause: Cause::NonDeterministicError, message }
    }

    /// Leaves workflow code at once, so that it cannot mistake the fault for an error to handle.
    pub fn raise(self) -> ! {
        std::panic::resume_unwind(Box::new(self))
    }
}

/// Unwraps what only a change of code or keys can mend, such as a result that cannot be read.
pub fn or_fault<T>(result: Result<T>, site: Site) -> T {
    result.unwrap_or_else(|error| Fault::new(format!("{error} (at {site})")).raise())
}

/// Runs the user's code, and turns its panic into a fault.
pub fn catch<T>(code: impl FnOnce() -> T) -> Result<T, Fault> {
    note_panic_sites();
    catch_unwind(AssertUnwindSafe(code)).map_err(fault_of)
}

/// A panic's location is shown only to the hook. The hook that was there before still runs.
fn note_panic_sites() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let previous = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            let _ = PANIC_SITE.try_with(|site| site.set(panic.location().map(ToString::to_string)));
            previous(panic);
        }));
    });
}

pub fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let owned = || panic.downcast_ref::<String>().map(String::as_str);
    panic.downcast_ref::<&str>().copied().or_else(owned).unwrap_or("no message")
}

fn fault_of(panic: Box<dyn Any + Send>) -> Fault {
    let panic = match panic.downcast::<Fault>() {
        Ok(fault) => return *fault,
        Err(panic) => panic,
    };
    let message = panic_message(&*panic);
    let site = PANIC_SITE.take().unwrap_or_default();
    if message.contains("Tokio 1.x runtime") {
        Fault::non_deterministic(format!(
            "the workflow used a Tokio timer, task or socket at {site}. {FOREIGN_ADVICE}"
        ))
    } else {
        Fault::new(format!("the workflow panicked at {site}: {message}"))
    }
}
