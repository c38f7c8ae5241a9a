package watch

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"runtime"

	"github.com/retrybudget/retrybudget/internal/config/document"
)

// A reading is compared by content, since a swapped file can keep its size and its time.
type reading struct {
	data []byte
	err  error
	// file says which file the path led to. It is nil if there was none.
	file fs.FileInfo
	// whole says that the file has had this content ever since it took the place of another, as by a rename.
	whole bool
}

func (r reading) equal(other reading) bool {
	return bytes.Equal(r.data, other.data) && fmt.Sprint(r.err) == fmt.Sprint(other.err)
}

// A reader opens the file by its path each time, so it sees a rename or a swap of symbolic links like any write.
type reader struct {
	path string
	// held is the file of the last reading.
	held *os.File
}

func (rd *reader) read(previous reading) reading {
	f, err := os.Open(rd.path)
	defer rd.hold(f)
	if err != nil {
		return reading{err: err}
	}
	var r reading
	if r.file, r.err = f.Stat(); r.err == nil {
		r.data, r.err = document.Read(f)
	}
	r.whole = !os.SameFile(r.file, previous.file) || previous.whole && r.equal(previous)
	return r
}

// hold closes the file that is held, and keeps f open in its place, so that no new file can get its number and pass
// for it. Windows does not reuse those numbers so soon, and could not rename over a file that is open.
func (rd *reader) hold(f *os.File) {
	_ = rd.held.Close() // It was only read, and may be nil.
	if rd.held = f; runtime.GOOS == "windows" {
		_ = f.Close()
	}
}
