//! The dedupe key index, designed so that an insert never writes to a random page.
//!
//! Keys are hashes, so a large B-tree would dirty one page per event. Instead, the newest keys are
//! in an in-memory map backed by an append-only log. A full map is flushed to an immutable run:
//! hash buckets written sequentially, and a Bloom filter that stays in memory. A lookup reads a
//! bucket only if the filter matches. An expired run is deleted as a whole.

use std::collections::HashMap;

use bytes::{Buf, BufMut};
use hookrelay_model::{EventId, Time};
use rusqlite::{Connection, OptionalExtension, Result, params};

use super::bloom_filter::{BloomFilter, Probe};

/// Just below the capacity of a `HashMap` with 2^18 slots.
const KEYS_PER_RUN: usize = if cfg!(test) { 1000 } else { 220_000 };
const BUCKET_BITS: u32 = 13;
const ENTRY_BYTES: usize = 36;

/// A byte array makes each map slot 40 bytes; `u128` alignment would make it 48.
pub type Hash = [u8; 16];

#[derive(Clone, Copy)]
pub struct Entry {
    pub event_id: EventId,
    pub expires_at: Time,
}

struct Run {
    id: i64,
    expires_at: Time,
    filter: BloomFilter,
}

pub struct DedupeIndex {
    recent_entries: HashMap<Hash, Entry>,
    /// Entries of the open transaction, discarded on rollback.
    staged_entries: HashMap<Hash, Entry>,
    /// Oldest first.
    runs: Vec<Run>,
}

impl DedupeIndex {
    pub fn load(connection: &Connection) -> Result<Self> {
        let mut recent_entries = HashMap::new();
        let mut log_statement = connection.prepare("SELECT entries FROM key_log ORDER BY id")?;
        for entries in log_statement.query_map([], |row| row.get::<_, Vec<u8>>("entries"))? {
            recent_entries.extend(decode_entries(&entries?));
        }
        let mut runs =
            connection.prepare("SELECT id, expires_at, filter FROM key_runs ORDER BY id")?;
        let runs = runs.query_map([], |row| {
            let filter = BloomFilter::from_bytes(&row.get::<_, Vec<u8>>("filter")?);
            Ok(Run { id: row.get("id")?, expires_at: Time(row.get("expires_at")?), filter })
        })?;
        Ok(Self {
            recent_entries,
            staged_entries: HashMap::new(),
            runs: runs.collect::<Result<_>>()?,
        })
    }

    /// Returns the event id of the newest entry for `hash`, unless that entry has expired.
    pub fn find_event_id(
        &self,
        connection: &Connection,
        hash: &Hash,
        now: Time,
    ) -> Result<Option<EventId>> {
        let newest_entry =
            match self.staged_entries.get(hash).or_else(|| self.recent_entries.get(hash)) {
                Some(entry) => Some(*entry),
                None => self.find_in_runs(connection, hash)?,
            };
        Ok(newest_entry.filter(|entry| entry.expires_at > now).map(|entry| entry.event_id))
    }

    fn find_in_runs(&self, connection: &Connection, hash: &Hash) -> Result<Option<Entry>> {
        let probe = Probe::new(u128::from_le_bytes(*hash));
        for run in self.runs.iter().rev().filter(|run| run.filter.may_contain(&probe)) {
            let mut bucket_statement =
                connection.prepare_cached("SELECT entries FROM key_buckets WHERE id = ?")?;
            let result = bucket_statement.query_row([get_bucket_id(run.id, hash)], |row| {
                Ok(decode_entries(&row.get::<_, Vec<u8>>("entries")?)
                    .find(|(stored_hash, _)| stored_hash == hash))
            });
            if let Some((_, entry)) = result.optional()?.flatten() {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    pub fn stage_entry(&mut self, hash: Hash, entry: Entry) {
        self.staged_entries.insert(hash, entry);
    }

    /// Appends the staged entries to the log. Call it inside the transaction, after the last
    /// `stage_entry`.
    pub fn write_staged_entries(&self, connection: &Connection) -> Result<()> {
        if !self.staged_entries.is_empty() {
            let mut insert =
                connection.prepare_cached("INSERT INTO key_log (entries) VALUES (?)")?;
            insert.execute([encode_entries(&self.staged_entries)])?;
        }
        Ok(())
    }

    /// Keeps the staged entries if `is_committed`, and discards them otherwise.
    pub fn end_transaction(&mut self, is_committed: bool) {
        self.recent_entries.extend(self.staged_entries.drain().filter(|_| is_committed));
    }

    pub fn flush_if_full(&mut self, connection: &mut Connection) -> Result<()> {
        if self.recent_entries.len() < KEYS_PER_RUN {
            return Ok(());
        }
        let run = Run {
            id: self.runs.last().map_or(1, |run| run.id + 1),
            expires_at: self
                .recent_entries
                .values()
                .map(|key| key.expires_at)
                .max()
                .unwrap_or_default(),
            filter: BloomFilter::from_hashes(
                self.recent_entries.keys().map(|hash| u128::from_le_bytes(*hash)),
            ),
        };
        let mut buckets = vec![Vec::new(); 1 << BUCKET_BITS];
        self.recent_entries
            .iter()
            .for_each(|key| buckets[get_bucket_id(0, key.0) as usize].push(key));

        let transaction = connection.transaction()?;
        transaction.execute("DELETE FROM key_log", [])?;
        let mut insert =
            transaction.prepare("INSERT INTO key_buckets (id, entries) VALUES (?, ?)")?;
        for (id, bucket) in (run.id << BUCKET_BITS..).zip(buckets) {
            insert.execute(params![id, encode_entries(bucket)])?;
        }
        drop(insert);
        let row = params![run.id, run.expires_at.0, run.filter.to_bytes()];
        transaction
            .execute("INSERT INTO key_runs (id, expires_at, filter) VALUES (?, ?, ?)", row)?;
        transaction.commit()?;

        self.runs.push(run);
        self.recent_entries.clear();
        Ok(())
    }

    /// Deletes at most one run, to keep the transaction short.
    pub fn delete_expired_run(&mut self, connection: &mut Connection, now: Time) -> Result<()> {
        let Some(index) = self.runs.iter().position(|run| run.expires_at <= now) else {
            return Ok(());
        };
        let id = self.runs[index].id;
        let transaction = connection.transaction()?;
        let bucket_id_range = [id << BUCKET_BITS, (id + 1) << BUCKET_BITS];
        transaction.execute("DELETE FROM key_buckets WHERE id >= ? AND id < ?", bucket_id_range)?;
        transaction.execute("DELETE FROM key_runs WHERE id = ?", [id])?;
        transaction.commit()?;
        self.runs.remove(index);
        Ok(())
    }

    /// Returns the keys of the run at `index`. Runs are ordered oldest first, followed by the
    /// in-memory keys.
    pub fn read_run(
        &self,
        connection: &Connection,
        index: usize,
    ) -> Result<Option<Vec<(Hash, Entry)>>> {
        let Some(run) = self.runs.get(index) else {
            let list_recent_entries =
                || self.recent_entries.iter().map(|(hash, entry)| (*hash, *entry)).collect();
            return Ok((index == self.runs.len()).then(list_recent_entries));
        };
        let mut keys = Vec::new();
        let mut buckets_statement =
            connection.prepare("SELECT entries FROM key_buckets WHERE id >= ? AND id < ?")?;
        let bucket_id_range = [run.id << BUCKET_BITS, (run.id + 1) << BUCKET_BITS];
        for entries in
            buckets_statement.query_map(bucket_id_range, |row| row.get::<_, Vec<u8>>("entries"))?
        {
            keys.extend(decode_entries(&entries?));
        }
        Ok(Some(keys))
    }
}

/// Uses the top bits of `hash`, which the Bloom filter does not use.
fn get_bucket_id(run_id: i64, hash: &Hash) -> i64 {
    run_id << BUCKET_BITS | (u128::from_le_bytes(*hash) >> (128 - BUCKET_BITS)) as i64
}

/// Each entry is the hash, then the event's row id (8 bytes), its nonce (6) and the expiry time
/// (6), all little-endian.
fn encode_entries<'a>(keys: impl IntoIterator<Item = (&'a Hash, &'a Entry)>) -> Vec<u8> {
    let keys = keys.into_iter();
    let mut bytes = Vec::with_capacity(keys.size_hint().0 * ENTRY_BYTES);
    for (hash, entry) in keys {
        bytes.put_slice(hash);
        bytes.put_i64_le(entry.event_id.row_id);
        bytes.put_int_le(entry.event_id.nonce, 6);
        bytes.put_int_le(entry.expires_at.0.min((1 << 47) - 1), 6);
    }
    bytes
}

fn decode_entries(bytes: &[u8]) -> impl Iterator<Item = (Hash, Entry)> {
    bytes.as_chunks::<ENTRY_BYTES>().0.iter().map(|entry| {
        let mut entry = entry.as_slice();
        let hash = entry.get_u128_le().to_le_bytes();
        let event_id = EventId { row_id: entry.get_i64_le(), nonce: entry.get_int_le(6) };
        (hash, Entry { event_id, expires_at: Time(entry.get_int_le(6)) })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DedupeKey;

    fn hash_number(number: i64) -> Hash {
        DedupeKey::compute_hash(&[&number.to_le_bytes()])
    }

    fn insert_key(
        index: &mut DedupeIndex,
        connection: &mut Connection,
        number: i64,
        event_row_id: i64,
        expires_at: i64,
    ) {
        index.flush_if_full(connection).unwrap();
        let event_id = EventId { row_id: event_row_id, nonce: 7 };
        index.stage_entry(hash_number(number), Entry { event_id, expires_at: Time(expires_at) });
        index.write_staged_entries(connection).unwrap();
        index.end_transaction(true);
    }

    #[test]
    fn keys_survive_flush_and_reload_until_expiry() {
        let mut connection = Connection::open_in_memory().unwrap();
        connection.execute_batch(&crate::migrations::SQLITE_MIGRATIONS.concat()).unwrap();
        let mut index = DedupeIndex::load(&connection).unwrap();
        insert_key(&mut index, &mut connection, -1, 1, i64::MAX);
        (0..3500).for_each(|number| {
            insert_key(&mut index, &mut connection, number, number, 10_000 + number)
        });
        insert_key(&mut index, &mut connection, 5, 9999, 20_000);
        index.stage_entry(hash_number(-2), index.recent_entries[&hash_number(5)]);
        index.end_transaction(false);
        assert!(
            index.find_event_id(&connection, &hash_number(-2), Time(0)).unwrap().is_none(),
            "rolled back"
        );

        let mut index = DedupeIndex::load(&connection).unwrap();
        assert_eq!(index.runs.len(), 3);
        let find_row_id = |index: &DedupeIndex, connection: &Connection, number, now| {
            index
                .find_event_id(connection, &hash_number(number), Time(now))
                .unwrap()
                .map(|event_id| event_id.row_id)
        };
        assert!(
            (6..3500).all(|number| find_row_id(&index, &connection, number, 0) == Some(number))
        );
        assert!((3500..9000).all(|number| find_row_id(&index, &connection, number, 0).is_none()));
        assert_eq!(find_row_id(&index, &connection, 5, 0), Some(9999), "the newest entry wins");
        assert_eq!(find_row_id(&index, &connection, 6, 10_006), None);

        (0..3).for_each(|_| index.delete_expired_run(&mut connection, Time(12_500)).unwrap());
        assert_eq!(
            DedupeIndex::load(&connection).unwrap().runs.len(),
            2,
            "a key that never expires stays"
        );
        assert_eq!(find_row_id(&index, &connection, -1, 12_500), Some(1));
        assert_eq!(find_row_id(&index, &connection, 2600, 12_500), Some(2600));
    }
}
