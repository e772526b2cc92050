//! Ties the names that the server knows to the types that the compiler checks.

use std::any::type_name;
use std::marker::PhantomData;

use crate::{ActivityContext, Context, Result};

/// A workflow (`C` is [`Context`]) or an activity (`C` is [`ActivityContext`]) from `I` to `O`.
///
/// An async function is one, under its own name without the module path. So is a [`Workflow`] or an
/// [`Activity`] constant, for code in another program, or to keep a name when a function is renamed.
#[diagnostic::on_unimplemented(message = "`{Self}` is not an `async fn({C}, Input) -> Result<Output>`")]
pub trait Definition<C, I, O> {
    /// The name on the wire.
    ///
    /// # Panics
    /// If this is a closure or a function pointer, which has no name.
    fn name(&self) -> &'static str;
}

impl<C, I, O, F, Fut> Definition<C, I, O> for F
where
    F: Fn(C, I) -> Fut,
    Fut: Future<Output = Result<O>>,
{
    fn name(&self) -> &'static str {
        let path = type_name::<F>();
        // Only a function pointer or a closure has a size, and a closure's path ends in `{{closure}}`.
        let is_named_function = size_of::<F>() == 0 && !path.ends_with('}');
        assert!(
            is_named_function,
            "`{path}` has no name; give it one with `Workflow::named` or `Activity::named`"
        );
        short_name(path)
    }
}

/// The last segment of a path, without generic arguments.
pub(crate) fn short_name(path: &str) -> &str {
    let path = without_trailing_generics(path);
    path.rsplit_once(':').map_or(path, |(_, name)| name)
}

fn without_trailing_generics(path: &str) -> &str {
    if !path.ends_with('>') {
        return path;
    }
    let mut depth = 0;
    for (index, byte) in path.bytes().enumerate().rev() {
        match byte {
            b'>' => depth += 1,
            b'<' => depth -= 1,
            _ => {}
        }
        if depth == 0 {
            return &path[..index];
        }
    }
    path
}

macro_rules! typed_names {
    ($($(#[$doc:meta])* $name:ident<$($type:ident),+>;)+) => {$(
        $(#[$doc])*
        pub struct $name<$($type),+> {
            pub(crate) name: &'static str,
            types: PhantomData<fn($($type),+)>,
        }

        impl<$($type),+> $name<$($type),+> {
            /// Gives these types to a name.
            pub const fn named(name: &'static str) -> Self {
                Self { name, types: PhantomData }
            }
        }

        impl<$($type),+> Copy for $name<$($type),+> {}

        impl<$($type),+> Clone for $name<$($type),+> {
            fn clone(&self) -> Self {
                *self
            }
        }
    )+};
}

typed_names! {
    /// A workflow known by name: `const REFUND: Workflow<Order, ()> = Workflow::named("Refund")`.
    Workflow<I, O>;
    /// An activity known by name: `const SCORE: Activity<Order, f64> = Activity::named("score")`.
    Activity<I, O>;
    /// A message to a workflow, with no reply: `const APPROVE: Signal<String> = Signal::named("approve")`.
    Signal<T>;
    /// A question that changes nothing: `const TOTAL: Query<(), u32> = Query::named("total")`.
    Query<I, O>;
    /// A request that a workflow may refuse, and answers: `const ADD: Update<u32, u32> = Update::named("add")`.
    Update<I, O>;
}

impl<I, O> Definition<Context, I, O> for Workflow<I, O> {
    fn name(&self) -> &'static str {
        self.name
    }
}

impl<I, O> Definition<ActivityContext, I, O> for Activity<I, O> {
    fn name(&self) -> &'static str {
        self.name
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_drop_paths_and_generics() {
        for path in ["pay", "shop::pay", "shop::pay<a::B<c::D>>", "<shop::Bank<a::B> as c::D>::pay"] {
            assert_eq!(short_name(path), "pay");
        }
    }

    #[test]
    #[should_panic(expected = "has no name")]
    fn a_closure_is_refused() {
        Definition::name(&|_: Context, (): ()| async { Ok(()) });
    }
}
