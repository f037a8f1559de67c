// A lockfuzz driver. It reads one call a line, and answers each with one line: yes, no, or error and a text.
// Put your own lock in acquire and release. Print anything else with eprintln!.
use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, ErrorKind};
use std::os::unix::io::AsRawFd;

const LOCK_EX: i32 = 2;
const LOCK_NB: i32 = 4;

extern "C" {
    fn flock(descriptor: i32, operation: i32) -> i32;
}

struct Lock {
    path: String,
    held: Option<File>,
}

impl Lock {
    /// Returns false if the lock is busy.
    fn acquire(&mut self) -> io::Result<bool> {
        let file = OpenOptions::new().append(true).create(true).open(&self.path)?;
        if unsafe { flock(file.as_raw_fd(), LOCK_EX | LOCK_NB) } != 0 {
            let error = io::Error::last_os_error();
            return if error.kind() == ErrorKind::WouldBlock { Ok(false) } else { Err(error) };
        }
        self.held = Some(file);
        Ok(true)
    }

    fn release(&mut self) -> io::Result<bool> {
        self.held = None;
        Ok(true)
    }
}

fn main() {
    let path = std::env::args().nth(1).expect("the first argument is the path") + ".lock";
    let mut lock = Lock { path, held: None };
    // The first line declares what the lock has, as in {"lease_seconds": 30, "calls": ["held"]}.
    println!("{}", r#"{}"#);
    for line in io::stdin().lock().lines() {
        let answer = match line.expect("a call is text").as_str() {
            "acquire" => lock.acquire(),
            "release" => lock.release(),
            other => panic!("unknown call {}", other),
        };
        match answer {
            Ok(true) => println!("yes"),
            Ok(false) => println!("no"),
            Err(error) => println!("error {:?}", error),
        }
    }
}
