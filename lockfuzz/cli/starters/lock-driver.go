// A lockfuzz driver. It reads one call a line, and answers each with one line: yes, no, or error and a text.
// Put your own lock in acquire and release. Print anything else to os.Stderr.
package main

import (
	"bufio"
	"fmt"
	"os"
	"syscall"
)

var path = os.Args[1] + ".lock"
var held *os.File

// acquire returns false if the lock is busy.
func acquire() (bool, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o644)
	if err != nil {
		return false, err
	}
	if err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		file.Close()
		if err == syscall.EWOULDBLOCK {
			return false, nil
		}
		return false, err
	}
	held = file
	return true, nil
}

func release() (bool, error) {
	return true, held.Close()
}

func main() {
	calls := map[string]func() (bool, error){"acquire": acquire, "release": release}
	// The first line declares what the lock has, as in {"lease_seconds": 30, "calls": ["held"]}.
	fmt.Println("{}")
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		if ok, err := calls[lines.Text()](); err != nil {
			fmt.Printf("error %q\n", err)
		} else if ok {
			fmt.Println("yes")
		} else {
			fmt.Println("no")
		}
	}
}
