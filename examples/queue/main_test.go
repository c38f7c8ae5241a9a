package main

func Example() {
	main()
	// Output:
	// order-1: redeliver, charges: 1
	// order-1: acknowledge, charges: 1
	// order-2: dead-letter, charges: 1
}
