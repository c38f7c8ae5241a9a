package inner

import "net/http"

func Fetch(url string) {
	for {
		if _, err := http.Get(url); err == nil {
			return
		}
	}
}
