//! Compares an entity's parts with the message that describes them in the schema.

use crate::packed::{PackableRow, PackedTable};
use crate::state::{Row, Table, Tracked};

pub trait Sample {
    type Value;

    /// Changes the part, so that the next patch holds the value that this returns.
    fn put_sample(&mut self) -> Self::Value;
}

impl<T: Clone + Default> Sample for Tracked<T> {
    type Value = T;

    fn put_sample(&mut self) -> T {
        **self = T::default();
        T::default()
    }
}

impl<R: Row> Sample for Table<R> {
    type Value = R;

    fn put_sample(&mut self) -> R {
        self.insert(R::default());
        R::default()
    }
}

impl<R: PackableRow> Sample for PackedTable<R> {
    type Value = R;

    fn put_sample(&mut self) -> R {
        self.recent.put_sample()
    }
}

impl<R: PackableRow> PackedTable<R> {
    pub fn remove(&mut self, id: &String) {
        self.recent.remove(id);
    }
}

/// Checks that each part is saved with the number and type of the message's field of the same name, and that neither
/// side has any other. A table is listed as `rows / removed_keys`, and a packed one again with a settled row.
macro_rules! check_parts {
    (
        $entity:ident as $stored:ident { $($part:ident $(/ $removed:ident)?,)* }
        $(and packed { $($table:ident($row:expr) => $packed:ident,)* })?
    ) => {
        use prost::Message as _;
        use $crate::state::save_patch;
        use $crate::schema::testing::Sample as _;

        let $stored { $($part: _, $($removed: _,)?)* $($($packed: _,)*)? } = $stored::default();
        let mut entity = $entity::default();
        assert_eq!(entity.parts().len(), [$(stringify!($part),)* $($(stringify!($packed),)*)?].len());
        $(
            let mut written = $stored::default();
            written.$part.push(entity.$part.put_sample());
            assert_eq!(save_patch(&mut entity.parts()), written.encode_to_vec(), stringify!($part));
            $(
                let key = $crate::state::Row::key(&written.$part[0]);
                entity.$part.remove(&key);
                let mut removal = $stored::default();
                removal.$removed.push(key.into());
                assert_eq!(save_patch(&mut entity.parts()), removal.encode_to_vec(), stringify!($removed));
            )?
        )*
        $($(
            let mut entity = $entity::default();
            entity.$table.insert($row);
            entity.$table.pack();
            let whole = $stored::decode(&*$crate::state::save_whole(&mut entity.parts())).unwrap();
            assert_eq!((whole.$table.len(), whole.$packed.len()), (0, 1), stringify!($packed));
        )*)?
    };
}

pub(crate) use check_parts;
