//! Reads libpq's password file, in which each line is `host:port:database:user:password`.

use std::{fs, io, os::unix::fs::PermissionsExt, path::Path};

/// Returns the password of the first line that matches `key`: the host, port, database and user.
pub fn read_password(path: &Path, key: [&str; 4]) -> io::Result<Option<String>> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() || metadata.permissions().mode() & 0o077 != 0 {
        return Err(io::Error::other("it must be a regular file with mode 0600 or less"));
    }
    Ok(fs::read_to_string(path)?.lines().find_map(|line| match_line(line, key)))
}

fn match_line(mut line: &str, key: [&str; 4]) -> Option<String> {
    if line.starts_with('#') {
        return None;
    }
    for expected_field in key {
        let (field, remaining_line) = split_field(line);
        if !line.starts_with("*:") && field != expected_field {
            return None;
        }
        line = remaining_line?;
    }
    Some(split_field(line).0)
}

/// Returns the first field of `line` without its escapes, and the text after that field's colon.
fn split_field(line: &str) -> (String, Option<&str>) {
    let (mut field, mut characters) = (String::new(), line.chars());
    while let Some(character) = characters.next() {
        match character {
            ':' => return (field, Some(characters.as_str())),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            _ => field.push(character),
        }
    }
    (field, None)
}
